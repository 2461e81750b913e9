"""This package implements markers: keys that agents compete for, so that one agent is chosen for each."""
