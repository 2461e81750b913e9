"""This module has moved."""

from orchestrator.rules.machine import decide as decide  # MOVED
