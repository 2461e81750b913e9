"""`decide(state, command, now)`: the events that a command calls for. It changes nothing."""

from collections.abc import Callable
from typing import Any

from orchestrator.events.types import Payload
from orchestrator.rules import commands, lease, run, task
from orchestrator.rules.state import RunState

_RULES: dict[type, Callable[[RunState, Any, int], list[Payload]]] = {
    commands.Start: run.start,
    commands.Cancel: run.cancel,
    commands.Wake: task.wake,
    commands.Claim: task.claim,
    commands.Complete: task.complete,
    commands.Fail: task.fail,
    commands.Release: task.release,
    commands.Expire: lease.expire,
}


def decide(state: RunState, command: commands.Command, now_us: int) -> list[Payload]:
    """No events means that the command was a repeat, or has been overtaken. A refusal is raised."""
    return _RULES[type(command)](state, command, now_us)
