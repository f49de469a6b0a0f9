"""Benchmarks of each job against a baseline. `python -m benchmarks.NAME` runs one."""
