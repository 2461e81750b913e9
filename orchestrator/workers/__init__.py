"""Runs steps: the pull worker, and the runner and context that each attempt gets."""
