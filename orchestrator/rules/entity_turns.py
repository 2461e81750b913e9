"""This module holds a run's side of calling an entity: the run waits for its turn, and then begins.

The entity's own side, its queue of calls and its state, is in `coordination/entities/`.
"""

from dataclasses import dataclass

from orchestrator.events.types import Payload, RunQueued, RunReleased
from orchestrator.rules.handler_registry import Command, decides, evolves
from orchestrator.rules.state import RunState


def awaits_turn(state: RunState) -> bool:
    """Returns whether a run is a call of an entity that has not begun, and whose delay, if any, is over."""
    return state.gated and not state.open and state.source is not None and state.source.entity is not None


def is_due_to_queue(state: RunState) -> bool:
    """Returns whether a delayed call of an entity is due, and has yet to join the entity's queue."""
    return awaits_turn(state) and state.delay > 0 and not state.is_queued


@dataclass(slots=True)
class JoinQueue(Command):
    """This command records that a delayed call has joined its entity's queue, so that it joins only once."""


@decides(JoinQueue)
def _join_queue(state: RunState, command: JoinQueue, now_us: int) -> list[Payload]:
    return [RunQueued()]


@evolves(RunQueued, valid_if=lambda state, event: is_due_to_queue(state))
def _on_queued(state: RunState, event: RunQueued, at_us: int) -> None:
    state.is_queued = True


@dataclass(slots=True)
class GiveTurn(Command):
    """This command lets a call of an entity begin, because the entity's earlier calls have ended."""


@decides(GiveTurn)
def _give_turn(state: RunState, command: GiveTurn, now_us: int) -> list[Payload]:
    return [RunReleased()] if awaits_turn(state) else []
