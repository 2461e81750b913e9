"""This package writes to the event log: it decides commands in transactions, and commits them in groups."""
