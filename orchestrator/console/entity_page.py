"""This module builds the JSON for the events on the console's page about one entity."""

from itertools import islice
from typing import Any

from orchestrator.app import entity_operations
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.events.envelope import Event
from orchestrator.saga import codec_metadata
from orchestrator.text import json_text

_MAX_STATE_CHARS = 300


def event_rows(app: Orchestrator, entity: str, key: str, after: int, limit: int) -> list[dict[str, Any]]:
    """Returns an entity's events after the version `after`, each with a preview of any new state."""
    return list(map(_row, islice(entity_operations.events(app, entity, key, after, limit), limit)))


def _row(event: Event) -> dict[str, Any]:
    data = event.data
    state = codec_metadata.remove(data.get("state")) if data.get("state_version") == event.version else None
    return {
        **{name: getattr(event, name) for name in ("version", "at", "type", "actor")},
        "run": data.get("run") or data.get("current"),
        "status": data.get("status"),
        "state": None if state is None else json_text(state, _MAX_STATE_CHARS, indent=None),
    }
