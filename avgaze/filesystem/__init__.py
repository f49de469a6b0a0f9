"""Atomic writes, file hashes, locks and disk errors."""
