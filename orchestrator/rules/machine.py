"""This module is the entry point to the state machine of a run."""

from orchestrator.rules import decide  # noqa: F401
from orchestrator.rules.dispatch import OPERATOR_ACTIONS
from orchestrator.rules.state import RunState


def allowed_actions(state: RunState) -> list[str]:
    """Returns the sorted names of the operator's actions that would now be accepted and change the run.

    The names are `cancel`, `resolve` and `signal`. A rerun is not listed, because it starts another run.
    """
    return sorted(name for name, is_allowed in OPERATOR_ACTIONS.items() if is_allowed(state))
