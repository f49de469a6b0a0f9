"""Inference of a dataset declaration from a user's files, for `avgaze add`."""
