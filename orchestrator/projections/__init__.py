"""The read models and their queries."""
