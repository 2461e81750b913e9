"""Every event type, by the name that it is stored under."""

from orchestrator.events import access, decisions, facts, snapshots, types
from orchestrator.events.types import Payload

_BASES = Payload, types.TaskEvent, types.CallEvent, decisions.Opening

EVENT_TYPES: dict[str, type[Payload]] = {
    name: kind
    for module in (types, facts, decisions, snapshots, access)
    for name, kind in vars(module).items()
    if isinstance(kind, type) and issubclass(kind, Payload) and kind not in _BASES
}
