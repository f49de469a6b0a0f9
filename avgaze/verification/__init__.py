"""The checks that `avgaze verify` runs."""
