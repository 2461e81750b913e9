"""This package decides which task runs next: claims, queue limits, fairness, timers and schedules."""
