"""Errors, input limits, progress reporting and workspace paths."""
