"""Reads `--input` and `--each`: files as people really save them, with nothing guessed."""
