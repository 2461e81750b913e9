"""Trials with real processes: `python -m tests.chaos` and `python -m tests.chaos.soak`. See docs/chaos.md."""
