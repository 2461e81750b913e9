"""Names the executions of one scenario, gives each its fault, and notes where others could strike.

MERGED: The faults that a proof injects, the places where it can, and how both are written and said.
"""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args
from urllib.parse import quote

from orchestrator.engine.claimed_task import ClaimedTask
from orchestrator.errors import InvalidInput, nearest
from orchestrator.rules.common import task_name
from orchestrator.rules.failures import has_attempts
from orchestrator.rules.state import RunState, TaskState

# In the order in which they are tried, which puts the simplest stories first.
Kind = Literal[
    "dies",
    "fails",
    "fails-after",
    "keeps-failing",
    "keeps-failing-after",
    "declines",
    "cancel",
    "last",
    "late",
    "late-fails",
]
KINDS: tuple[Kind, ...] = get_args(Kind)

_WORDS: dict[Kind, str] = {
    "dies": "the worker of {} dies after its effect, before that is recorded",
    "fails": "{} fails once, before its effect",
    "fails-after": "{} fails once, after its effect",
    "keeps-failing": "{} fails on every attempt, before its effect",
    "keeps-failing-after": "{} fails on every attempt, after its effect",
    "declines": "{} raises Permanent, before its effect",
    "cancel": "the run is cancelled during {}",
    "last": "{} finishes in another order: after all that can run beside it",
    "late": "{} stalls and loses its claim, and has its effect only after the undo has ended",
    "late-fails": "{} stalls and loses its claim, has its effect after the undo has ended, and then raises",
}

_ID = re.compile(r"(?=[\w-]*\d)[\w-]{16,}|\b\d+\b")


class PlannedFault(NamedTuple):
    """`site` names one execution, or one checkpoint in it, in the same way in every scenario.

    `book.2/undo:hotel[3]#2@1` is the first checkpoint in the second execution of the compensation of item 3
    of step `hotel`, in the second child of step `book`.
    """

    kind: Kind
    site: str


Scenario = tuple[PlannedFault, ...]


class FaultOpportunity(NamedTuple):
    """A site that a scenario came to, and the faults that would make sense there.

    `step` is the same for all items and attempts. `is_retry`: its task has been executed before.
    `undoes_result`: it is a compensation of a step that completed.
    """

    site: str
    kinds: tuple[Kind, ...]
    step: str
    is_retry: bool
    undoes_result: bool


def escaped(name: str) -> str:
    return quote(name, safe="")


def without_ids(name: str) -> str:
    """Ids differ in each scenario, and numbers in each round of a loop."""
    return _ID.sub("*", name)


def in_words(fault: PlannedFault, what: str) -> str:
    return _WORDS[fault.kind].format(what)


def written(saga: str, scenario: Scenario) -> str:
    return f"{escaped(saga)}: {', '.join(map(' '.join, scenario)) or 'no fault'}"


def read(text: object, saga: str) -> Scenario | None:
    """None if it is of another saga."""
    if not isinstance(text, str) or ": " not in text:
        raise InvalidInput(
            f"{text!r} is not a scenario. Copy it from a proof's last line, as in 'shop: dies pay'."
        )
    name, _, listed = text.strip().partition(": ")
    if name != escaped(saga):
        return None
    faults = []
    for each in [] if listed == "no fault" else listed.split(","):
        kind, _, site = each.strip().partition(" ")
        if kind not in KINDS:
            raise InvalidInput(f"The scenario {text!r} has an unknown fault, {kind!r}.{nearest(kind, KINDS)}")
        faults.append(PlannedFault(kind, site.strip()))
    return tuple(faults)


@dataclass(slots=True)
class FaultSite:
    """One execution. `label` is the same for all those of a step's item, and `kinds` are what suits it."""

    grant: ClaimedTask
    name: str
    label: str
    words: str
    kinds: set[Kind]
    is_retry: bool
    checkpoints: int = 0
    has_fault: bool = False


class Injector:
    def __init__(self, scenario: Scenario, root: str) -> None:
        # Those that have struck, in order, each in words.
        self.struck: dict[PlannedFault, str] = {}
        # The openings after the latest fault.
        self.openings: list[FaultOpportunity] = []
        self._faults = set(scenario)
        self._paths = {root: ""}
        self._executions = Counter[str]()
        self._tasks: set[tuple[str, int]] = set()
        # The faults that last every attempt, by a task's label and perhaps its checkpoint's name.
        self._lasting: dict[tuple[str, str | None], Kind] = {}

    def site_of(self, grant: ClaimedTask) -> FaultSite | None:
        """None for what gets no faults: tasks without effects, hooks, and runs of other families."""
        state, task = grant.state, grant.task
        if task.role not in ("do", "undo") or state.id not in self._paths:
            return None
        label = self._paths[state.id] + _label(task)
        self._executions[label] = nth = self._executions[label] + 1
        words = task_name(task.node.name, task.role, task.index)
        words += self.within(state)
        words += f", on its execution {nth}," if nth > 1 else ""
        is_retry = (grant.stream, task.id) in self._tasks
        self._tasks.add((grant.stream, task.id))
        return FaultSite(
            grant, f"{label}#{nth}" if nth > 1 else label, label, words, _kinds_for(task), is_retry
        )

    def within(self, state: RunState) -> str:
        return f" in child saga {state.graph.plan.saga!r}" if self._paths.get(state.id) else ""

    def adopt_children(self, state: RunState, task: TaskState) -> None:
        """By number, since a child's name may differ between scenarios."""
        if task.brood is not None and state.id in self._paths:
            for number, child in enumerate(task.brood.children, 1):
                self._paths.setdefault(child.id, f"{self._paths[state.id]}{_label(task)}.{number}/")

    def goes_last(self, site: FaultSite) -> bool:
        """Asked while others are ready beside it."""
        if self._strikes("last", site.name, site.words):
            return True
        self._open(site, site.name, {"last"})
        return False

    def fault_at(self, site: FaultSite) -> Kind | None:
        fault = self._fault(site.name, site.words, (site.label, None))
        site.has_fault = fault is not None
        return fault

    def fault_at_checkpoint(self, site: FaultSite, name: str) -> Kind | None:
        site.checkpoints += 1
        within = f"{site.name}@{site.checkpoints}"
        fault = self._fault(within, f"checkpoint {name!r} of {site.words}", (site.label, name))
        site.has_fault |= fault is not None
        if not site.has_fault:
            self._open(site, within, site.kinds & {"dies", "keeps-failing-after"})
        return fault

    def passed(self, site: FaultSite, *, completed: bool) -> None:
        """It has run without a fault."""
        kinds = site.kinds if completed else site.kinds - {"fails-after", "keeps-failing-after", "late-fails"}
        self._open(site, site.name, kinds)

    def lift(self) -> None:
        self._lasting.clear()

    def _fault(self, site: str, words: str, task: tuple[str, str | None]) -> Kind | None:
        for kind, where in self._faults:
            if where == site and kind != "last" and self._strikes(kind, site, words):
                if kind.startswith("keeps"):
                    self._lasting[task] = kind
                return kind
        return self._lasting.get(task)

    def _strikes(self, kind: Kind, site: str, words: str) -> bool:
        if (fault := PlannedFault(kind, site)) not in self._faults:
            return False
        self.struck[fault] = in_words(fault, words).rstrip(",").replace(",,", ",")
        self.openings.clear()
        return True

    def _open(self, site: FaultSite, name: str, kinds: set[Kind]) -> None:
        task = site.grant.task
        step = f"{site.grant.state.graph.plan.saga} {task.node.name} {task.role}"
        undoes_result = task.of is not None and task.of.phase == "completed"
        ordered = tuple(kind for kind in KINDS if kind in kinds)
        self.openings.append(FaultOpportunity(name, ordered, step, site.is_retry, undoes_result))


def _label(task: TaskState) -> str:
    index = "" if task.index is None else f"[{task.index}]"
    return f"{'' if task.role == 'do' else task.role + ':'}{escaped(task.node.name)}{index}"


def _kinds_for(task: TaskState) -> set[Kind]:
    if task.action.code is None:
        # An outside agent's effects are not here to repeat.
        return {"keeps-failing", "cancel"} if task.role == "do" else set()
    kinds: set[Kind] = {"dies", "fails", "fails-after", "late"}
    if task.role == "undo":
        return kinds | {"cancel"}
    kinds |= {"cancel", "keeps-failing", "keeps-failing-after", "late-fails"}
    if not has_attempts(task):
        kinds -= {"fails", "fails-after"}
    return kinds | {"declines"} if task.node.plan.pivot else kinds
