"""Conversion of published checkpoints to avgaze's parameter names."""
