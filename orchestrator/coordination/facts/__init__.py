"""This package implements facts: shared values that are written only at the version that was read."""
