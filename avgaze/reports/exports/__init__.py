"""Metadata exports: BibTeX, Croissant and OpenLineage."""
