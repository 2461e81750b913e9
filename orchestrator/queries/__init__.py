"""This package reads the projections, to report status and to find the tasks and timers that are due."""
