"""Trials with real processes: `python -m tests.chaos` and `python -m tests.chaos.soak`. See the manual."""
