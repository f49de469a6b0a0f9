"""Fold assignment and duplicate video detection."""
