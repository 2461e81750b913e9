"""This package defines the stored format of events, and how to read and describe them."""
