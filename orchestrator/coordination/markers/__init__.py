"""This package implements markers: keys that several agents claim, so that one agent is chosen."""
