"""This module has moved."""

from orchestrator.rules.machine import follow_up as follow_up  # MOVED
