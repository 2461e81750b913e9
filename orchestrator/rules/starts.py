"""Decides whether a start with the id of an existing run repeats the start of that run, or conflicts with it.

Only what the caller chose is compared. What the code or a policy file chose may have changed in a deploy.
"""

from typing import Any

from orchestrator.errors import Conflict
from orchestrator.rules.commands import Start
from orchestrator.rules.keys import same_value
from orchestrator.rules.state import RunState

# A caller that computes a delay from a due time reads its own clock, some time before the start is stored.
_DELAY_TOLERANCE_S = 30


def check_repeat(state: RunState, command: Start, now_us: int) -> None:
    """Raises `Conflict`, with the first difference."""
    plan = state.graph.plan
    if command.saga != plan.saga:
        raise _conflict(state, f"exists, and is of saga {plan.saga!r}")
    if not same_value(state.input, command.input):
        raise _conflict(state, "exists with another input")
    if "queue" in command.options and not (len(plan.steps) == 1 and plan.steps[0].remote):
        raise _conflict(state, "exists, and is not a lone task")
    recorded = _options_of(state)
    for name, given in command.options.items():
        if name == "delay":
            is_same = _is_same_delay(state, given, now_us)
        elif name in ("labels", "priority"):
            # These do not change what runs or where, so a repeat may leave them out.
            is_same = not given or recorded[name] == given
        else:
            is_same = recorded[name] == given or name in plan.steps[0].do.set_for_step
        if not is_same:
            raise _conflict(state, f"exists with {name}={recorded[name]!r}, not {given!r}")


def _options_of(state: RunState) -> dict[str, Any]:
    """Those from `queue` on are given only for a lone task."""
    step = state.graph.plan.steps[0]
    return {
        "labels": state.labels,
        "priority": state.priority,
        "delay": state.delay,
        "key": state.key,
        "assign": state.assign,
        "queue": step.do.queue,
        "pin": step.do.pin,
        "requires": step.do.requires,
        "on_failure": step.on_failure,
        **dict(step.do.retry),
    }


def _is_same_delay(state: RunState, delay: float, now_us: int) -> bool:
    """A repeat gives the same length of time again, or what is left of it by now."""
    if delay and not state.delay:
        return False
    left = state.delay - (now_us - state.created_us) / 1e6
    return left - _DELAY_TOLERANCE_S <= delay <= state.delay + _DELAY_TOLERANCE_S


def _conflict(state: RunState, difference: str) -> Conflict:
    return Conflict(f"Run {state.id!r} {difference}. Use another id.")
