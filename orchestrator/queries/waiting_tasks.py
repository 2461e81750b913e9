"""Finds the tasks that wait for a fact or a decision."""

from sqlalchemy import bindparam, select

from orchestrator.events.envelope import DECISION_PREFIX, FACT_PREFIX
from orchestrator.rules.commands import BeginWait
from orchestrator.rules.state import WaitState
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import Statement, in_phase
from orchestrator.store.tables import TASKS

_BEHIND = Statement(
    in_phase(select(TASKS.c.stream, TASKS.c.task, TASKS.c.origin, TASKS.c.lane), "waiting", "waiting_for")
    .where(TASKS.c.awaits >= bindparam("low"), TASKS.c.awaits < bindparam("high"))
    .order_by(TASKS.c.awaits, TASKS.c.origin)
    .limit(bindparam("limit"))
)


def stream_of(wait: WaitState | BeginWait) -> str:
    """Of its topic."""
    return f"{FACT_PREFIX if wait.kind == 'fact' else DECISION_PREFIX}{wait.topic}"


def awaits(wait: WaitState) -> str:
    """As a task's row has it."""
    if wait.topic is not None:
        return _entry(stream_of(wait), wait.after_version)
    return "children:" if wait.children else f"{wait.kind}:{wait.signal or wait.name}"


def topic_in(entry: str) -> str:
    return entry.split(":", 2)[2].rpartition(":")[0]


def behind(connection: Connection, stream: str, version: int, limit: int) -> list[Row]:
    """The run, the task, its origin and its lane, for those whose wait this version of the stream meets."""
    return connection.rows(_BEHIND, low=_entry(stream, 0), high=_entry(stream, version), limit=limit)


def _entry(stream: str, after_version: int) -> str:
    """The length keeps apart two keys of which one begins with the other, so a key's waits are one range."""
    kind, _, topic = stream.partition(":")
    return f"{kind}:{len(topic)}:{topic}:{after_version:010}"
