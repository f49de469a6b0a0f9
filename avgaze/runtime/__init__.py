"""Subprocesses, signals, the parser sandbox and CPU resources."""
