"""This module has moved."""

from orchestrator.rules.machine import evolve as evolve  # MOVED
