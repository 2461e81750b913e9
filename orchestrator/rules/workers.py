"""This module decides which events record a worker's life: joining, draining, stopping, dying and recovering.

The latest event in a worker's stream is the worker's whole state.
"""

from typing import Literal

from orchestrator.events import types as events
from orchestrator.events.types import Payload

# The status that a worker reports in its heartbeat. Only other processes can find a worker dead.
ReportedStatus = Literal["starting", "working", "draining", "stopped"]


def record_heartbeat(
    latest: Payload | None, status: ReportedStatus, joined: events.WorkerJoined, *, first: bool, lapsed: bool
) -> list[Payload]:
    """Returns the events that bring a worker's stream up to date with the status in its heartbeat.

    `first` means that this is the worker's first heartbeat. `lapsed` means that the previous heartbeat under
    this name expired without anyone noticing.
    """
    new: list[Payload] = []
    if lapsed and (died := record_death(latest)):
        new, latest = died, died[-1]
    if isinstance(latest, events.WorkerDied):
        new.append(latest := events.WorkerRecovered())
    if first or latest is None or (isinstance(latest, events.WorkerStopped) and status != "stopped"):
        new.append(latest := joined)
    if status == "draining" and not isinstance(latest, events.WorkerDraining):
        new.append(events.WorkerDraining())
    if status == "stopped" and not isinstance(latest, events.WorkerStopped):
        new.append(events.WorkerStopped())
    return new


def record_death(latest: Payload | None) -> list[Payload]:
    """Returns the event for a worker whose heartbeat has expired, unless it has already died or stopped."""
    return [] if isinstance(latest, events.WorkerDied | events.WorkerStopped) else [events.WorkerDied()]
