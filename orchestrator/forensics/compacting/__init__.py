"""Moves the events of old runs from the log to the archive."""
