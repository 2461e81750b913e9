"""This package implements facts: shared, versioned values that are written by compare-and-set."""
