"""`decide(state, command, now)`: the events that a command calls for. It changes nothing."""

from collections.abc import Callable
from typing import Any

from orchestrator.events.types import Payload
from orchestrator.rules import children, commands, failing, family, lease, owning, people, run, task, waits
from orchestrator.rules.state import RunState

_RULES: dict[type, Callable[[RunState, Any, int], list[Payload]]] = {
    commands.Start: run.start,
    commands.Cancel: run.cancel,
    commands.Wake: run.wake,
    commands.Assign: task.assign,
    commands.Claim: task.claim,
    commands.Complete: task.complete,
    commands.Release: task.release,
    commands.Defer: task.defer,
    commands.MoveTimeout: task.move_timeout,
    commands.Checkpoint: task.checkpoint,
    commands.Own: owning.own,
    commands.Fail: failing.fail,
    commands.Bar: failing.bar,
    commands.Halt: failing.halt,
    commands.Expire: lease.expire,
    commands.Await: waits.begin,
    commands.Notice: waits.notice,
    commands.Signal: waits.signal,
    commands.Spawn: children.spawn,
    commands.Hear: children.hear,
    commands.Obey: family.obey,
    commands.Resolve: people.resolve,
}


def decide(state: RunState, command: commands.Command, now_us: int) -> list[Payload]:
    """No events means that the command was a repeat, or has been overtaken. A refusal is raised."""
    return _RULES[type(command)](state, command, now_us)
