"""The fetch stage: downloads, checksum pins and simulated data."""
