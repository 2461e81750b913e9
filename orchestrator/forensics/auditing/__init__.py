"""Checks the log, and the projections against it: to report on them, or to repair them."""
