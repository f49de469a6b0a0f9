"""The entry point for `python -m avgaze`."""

from avgaze.cli.app import main

main()
