"""What can be asked of a run. A command about a claim carries its fence: the version of it that was read."""

from dataclasses import dataclass
from typing import Any

from orchestrator.events.types import Failure


@dataclass(slots=True)
class Start:
    saga: str
    seed: str
    input: Any
    labels: dict[str, str]
    priority: int = 0
    delay: float = 0


@dataclass(slots=True)
class Cancel:
    reason: str = ""
    expected_version: int | None = None


@dataclass(slots=True)
class Wake:
    """A delayed task seems due."""

    task: int


@dataclass(slots=True)
class Claim:
    task: int
    worker: str
    lease: float


@dataclass(slots=True)
class Complete:
    task: int
    fence: int
    result: Any


@dataclass(slots=True)
class Fail:
    """`escalate`: the fault lies in what is stored, so neither a retry nor an undo is the answer."""

    task: int
    fence: int
    error: Failure
    permanent: bool = False
    escalate: bool = False


@dataclass(slots=True)
class Release:
    task: int
    fence: int


@dataclass(slots=True)
class Expire:
    """A claim seems overdue. `renewed_us` is the deadline of its latest renewal, if it had one."""

    task: int
    fence: int
    renewed_us: int | None = None


Report = Complete | Fail | Release
Command = Start | Cancel | Wake | Claim | Expire | Report
