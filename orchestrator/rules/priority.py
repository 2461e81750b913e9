"""This module has moved."""

from orchestrator.rules.tasks import indexed_key_of
from orchestrator.rules.tasks import lane_of as lane_of  # MOVED

key_of = indexed_key_of  # MOVED
