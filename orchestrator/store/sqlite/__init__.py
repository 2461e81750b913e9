"""The log in a SQLite file: one writer at a time, on one machine."""
