"""Writing and reading the stored dataset format."""
