"""Locating, listing and extracting a dataset's source files."""
