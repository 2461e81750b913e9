"""This package keeps the event log in a SQLite file, which one process writes at a time, on one machine."""
