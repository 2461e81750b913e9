"""This module holds the tables in which the rules of a run register themselves."""

from collections.abc import Callable

from orchestrator.rules.state import RunState

IsAllowed = Callable[[RunState], bool]

# The name of each action that an operator can take on a run -> whether a run allows the action now.
OPERATOR_ACTIONS: dict[str, IsAllowed] = {}


def operator_action(name: str) -> Callable[[IsAllowed], IsAllowed]:
    """Registers the function that says whether a run allows the operator's action `name`."""

    def register(is_allowed: IsAllowed) -> IsAllowed:
        OPERATOR_ACTIONS[name] = is_allowed
        return is_allowed

    return register
