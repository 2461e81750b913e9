"""What happened to a run, and why, in plain words."""
