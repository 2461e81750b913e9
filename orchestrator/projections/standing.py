"""A quick look at whether a claim's holder may begin something new."""

from sqlalchemy import bindparam, select

from orchestrator.store.connection import Connection
from orchestrator.store.statements import Statement
from orchestrator.store.tables import RUNS, TASKS

_CLAIM = Statement(
    select(TASKS.c.phase, TASKS.c.fence, TASKS.c.revoke_us, RUNS.c.outcome)
    .join_from(TASKS, RUNS, RUNS.c.stream == TASKS.c.stream)
    .where(TASKS.c.stream == bindparam("stream"), TASKS.c.task == bindparam("task"))
)


def surely_stands(connection: Connection, stream: str, task: int, fence: int, *, stops: bool) -> bool:
    """If not, the run's own state must tell. `stops`: an undo of the run stops this task."""
    for phase, holder, revoke_us, outcome in connection.rows(_CLAIM, stream=stream, task=task):
        is_held = (phase, holder) == ("running", fence) and (not revoke_us or connection.now_us() < revoke_us)
        return is_held and (outcome == "completed" or not stops)
    return False
