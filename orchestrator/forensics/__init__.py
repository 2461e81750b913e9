"""Reads the past back, proves the record whole, and keeps it small. None of it needs a user's code."""
