"""Manifests, provenance records and caches."""
