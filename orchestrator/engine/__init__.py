"""This package turns commands into events, and commits them to the event log in shared transactions."""
