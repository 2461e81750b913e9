"""Declares the commands and their flags. Each imports its action only as it runs, so `--help` is quick."""
