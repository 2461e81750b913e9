"""`decide(state, command, now)`: the events that a command calls for. It changes nothing."""

from collections.abc import Callable
from typing import Any

from orchestrator.events.types import Payload
from orchestrator.rules import children, commands, escalations, failures, ownership, run, tasks, waits
from orchestrator.rules.state import RunState

_RULES: dict[type, Callable[[RunState, Any, int], list[Payload]]] = {
    commands.StartRun: run.start,
    commands.CancelRun: run.cancel,
    commands.WakeTask: run.wake,
    commands.AssignTask: tasks.assign,
    commands.ClaimTask: tasks.claim,
    commands.CompleteTask: tasks.complete,
    commands.ReleaseTask: tasks.release,
    commands.DeferTask: tasks.defer,
    commands.MoveTimeout: tasks.move_timeout,
    commands.StoreCheckpoint: tasks.checkpoint,
    commands.RecordOwnership: ownership.own,
    commands.FailTask: failures.fail,
    commands.FailByBreaker: failures.bar,
    commands.HaltTriggerLoop: failures.halt,
    commands.ExpireClaim: tasks.expire,
    commands.BeginWait: waits.begin,
    commands.NotifyWaiter: waits.notice,
    commands.SignalRun: waits.signal,
    commands.SpawnChild: children.spawn,
    commands.ChildUpdate: children.hear,
    commands.ParentOrder: children.obey,
    commands.ResolveEscalation: escalations.resolve,
}


def decide(state: RunState, command: commands.Command, now_us: int) -> list[Payload]:
    """No events means that the command was a repeat, or has been overtaken. A refusal is raised."""
    return _RULES[type(command)](state, command, now_us)
