"""Descriptions of the declared datasets."""
