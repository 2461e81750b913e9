"""This package implements `prove`, which tests a saga by running it under injected faults."""
