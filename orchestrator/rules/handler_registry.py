"""This module holds the registries of a run's command and event handlers, and the decorators that fill them.

The module `state_machine` looks handlers up in these registries. It also imports every module that defines
handlers, which registers them.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from orchestrator.events.types import Payload
from orchestrator.rules.state import RunState, TaskState


class Command:
    """A command is a request to change one run. Each subclass is defined beside its handler."""

    __slots__ = ()


C = TypeVar("C", bound=Command)
E = TypeVar("E", bound=Payload)
R = TypeVar("R", bound=TaskState | None)

# The last argument of a decide or evolve function is a time, in microseconds since 1970.
Decide = Callable[[RunState, C, int], list[Payload]]
Evolve = Callable[[RunState, E, int], R]
ImportCheck = Callable[[RunState, E], bool]
IsAllowed = Callable[[RunState], bool]

DECIDE: dict[type[Command], Decide[Any]] = {}
EVOLVE: dict[type[Payload], Evolve[Any, TaskState | None]] = {}
IMPORT_CHECKS: dict[type[Payload], ImportCheck[Any]] = {}
OPERATOR_ACTIONS: dict[str, IsAllowed] = {}


def decides(command_type: type[C]) -> Callable[[Decide[C]], Decide[C]]:
    """Registers the function that returns the events for a type of command. It must not change the state."""

    def register(decide: Decide[C]) -> Decide[C]:
        assert command_type not in DECIDE, f"{command_type.__name__} has two rules"
        DECIDE[command_type] = decide
        return decide

    return register


def evolves(event_type: type[E], *, valid_if: ImportCheck[E]) -> Callable[[Evolve[E, R]], Evolve[E, R]]:
    """Registers the function that applies a type of event to a run's state, and the event's import check.

    The function returns the task whose latest event this now is, or None. It trusts its event, because a rule
    made that event. The events of an export file are not trusted, so an import first calls `valid_if`, which
    says whether the event can follow the state. An import also refuses an event that makes either function
    raise, so `valid_if` need not repeat a lookup that the function makes.
    """

    def register(evolve: Evolve[E, R]) -> Evolve[E, R]:
        assert event_type not in EVOLVE, f"{event_type.__name__} has two evolve functions"
        EVOLVE[event_type], IMPORT_CHECKS[event_type] = evolve, valid_if
        return evolve

    return register


def always(state: RunState, event: Payload) -> bool:
    """Accepts any event. Use it as `valid_if` for an event type that needs no check when it is imported."""
    return True


def operator_action(name: str) -> Callable[[IsAllowed], IsAllowed]:
    """Registers the function that says whether a run now allows an operator's action, such as `cancel`.

    That function must use the same checks as the handler of the action's command, so that the two always
    agree.
    """

    def register(is_allowed: IsAllowed) -> IsAllowed:
        OPERATOR_ACTIONS[name] = is_allowed
        return is_allowed

    return register
