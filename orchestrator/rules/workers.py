"""A worker's life, as a state machine. Its stream's latest event is its state."""

from typing import Literal

from orchestrator.events import types as events
from orchestrator.events.types import Payload

# What a worker says of itself. Only others can find it dead.
Said = Literal["starting", "working", "draining", "stopped"]


def on_beat(
    latest: Payload | None, said: Said, joined: events.WorkerJoined, *, first: bool, lapsed: bool
) -> list[Payload]:
    """`first`: this worker has not been heard before. `lapsed`: the last of its name ran out unnoticed."""
    found: list[Payload] = []
    if lapsed and (died := on_silence(latest)):
        found, latest = died, died[-1]
    if isinstance(latest, events.WorkerDied):
        found.append(latest := events.WorkerRecovered())
    if first or latest is None or (isinstance(latest, events.WorkerStopped) and said != "stopped"):
        found.append(latest := joined)
    if said == "draining" and not isinstance(latest, events.WorkerDraining):
        found.append(events.WorkerDraining())
    if said == "stopped" and not isinstance(latest, events.WorkerStopped):
        found.append(events.WorkerStopped())
    return found


def on_silence(latest: Payload | None) -> list[Payload]:
    return [] if isinstance(latest, events.WorkerDied | events.WorkerStopped) else [events.WorkerDied()]
