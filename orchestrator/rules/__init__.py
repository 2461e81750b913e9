"""The rules of a run as pure functions: no I/O, clock, randomness or user code.

A function that returns events is part of `decide`. One named `on_...` is part of `evolve`.
"""
