"""Checks that protect a workspace's files while a command runs."""
