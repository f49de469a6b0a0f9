"""Schemas of `params.yaml` and of dataset declarations, and the presets."""
