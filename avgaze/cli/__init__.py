"""Argument parsing and output. Commands import lazily, to keep `--help` fast."""
