"""This module gives names to the columns of the rows in the `runs` and `tasks` tables."""

from typing import NamedTuple

from orchestrator.events.types import Role
from orchestrator.rules.state import Phase, Status


class RunFields(NamedTuple):
    """This class holds one row of the `runs` table, with a field for each column in the table's order."""

    origin: int
    stream: str
    saga: str
    plan: str
    status: Status
    outcome: str
    created_us: int
    ended_us: int | None
    error_step: str | None
    error: str | None
    awaits: str | None
    parent: str | None
    compacted: bool
    labels: str
    input: str
    unconsumed: str | None
    continued: int | None
    budget: str | None
    spent: str | None
    version: int


class TaskFields(NamedTuple):
    """This class holds one row of the `tasks` table, with a field for each column in the table's order."""

    stream: str
    task: int
    step: str
    role: Role
    item: int | None
    urgency: int
    origin: int
    phase: Phase
    rank: int
    lane: str | None
    key: str | None
    since_us: int
    due_us: int | None
    revoke_us: int | None
    attempts: int
    fence: int
    owner: str | None
    disputed: bool
    awaits: str | None
    escalation: int | None
    error: str | None
    result: str | None
