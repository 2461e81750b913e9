"""This package runs workers inside the `dramatiq` command, and wakes them through its broker."""
