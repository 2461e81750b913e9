"""The rules of a run as pure functions: no I/O, clock, randomness or user code."""
