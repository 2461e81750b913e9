"""This module defines the faults that a test can inject, and decides which task execution gets which."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from orchestrator.app.questions import Question
from orchestrator.errors import InvalidInput, did_you_mean
from orchestrator.rules.failures import has_attempts
from orchestrator.scheduling.claim import ClaimedTask
from orchestrator.testing.fault_injection.runs_under_test import (
    RunsUnderTest,
    escape_name,
    is_workflow_function,
)

# Faults are tried in this order, so that the failure that is easiest to understand is found first.
FaultKind = Literal[
    "denied",
    "unanswered",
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
FAULT_KINDS: tuple[FaultKind, ...] = get_args(FaultKind)

_DESCRIPTIONS: dict[FaultKind, str] = {
    "denied": "{} is answered with no",
    "unanswered": "{} gets no answer before its timeout",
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

QUESTION_FAULTS = "denied", "unanswered"
# These faults do not change an execution of a task.
_INJECTED_ELSEWHERE = "last", *QUESTION_FAULTS

_ID = re.compile(r"(?=[\w-]*\d)[\w-]{16,}|\b\d+\b")


class PlannedFault(NamedTuple):
    """A `PlannedFault` is one fault that a test is to inject: its kind, and its site (where in the run).

    `site` names one execution of a task, or one checkpoint in it, in the same way in every scenario. For
    example, `book.2/undo:hotel[3]#2@1` is the first checkpoint in the second execution of the compensation of
    item 3 of step `hotel`, in the second child of step `book`. `round(2)/charge(3)` is the third call of
    step `charge` after the run has continued as new, and `cart.add(1)/reserve` is in a call of an entity.
    `question(2)` is the second question that any of the runs has asked.
    """

    kind: FaultKind
    site: str


Scenario = tuple[PlannedFault, ...]


class FaultOpportunity(NamedTuple):
    """A `FaultOpportunity` is a point that a test run reached, with the faults that could be injected there.

    `step` identifies the step, whatever the item or attempt. `is_retry` means that the task was executed
    before. `undoes_result` means that the task is the compensation of a step that completed.
    """

    site: str
    kinds: tuple[FaultKind, ...]
    step: str
    is_retry: bool
    undoes_result: bool


def without_ids(name: str) -> str:
    """Replaces the ids and numbers in a name with `*`, so it is the same in every test run and loop round."""
    return _ID.sub("*", name)


def format_scenario(saga: str, scenario: Scenario) -> str:
    """Returns a scenario of faults as the text that `prove(replay=...)` accepts, such as "shop: dies pay"."""
    return f"{escape_name(saga)}: {', '.join(map(' '.join, scenario)) or 'no fault'}"


def parse_scenario(text: object, saga: str) -> Scenario | None:
    """Parses a scenario of faults from text such as "shop: dies pay". Returns None for another saga's."""
    if not isinstance(text, str) or ": " not in text:
        raise InvalidInput(
            f"{text!r} is not a scenario. Copy it from a proof's last line, as in 'shop: dies pay'."
        )
    name, _, fault_list = text.strip().partition(": ")
    if name != escape_name(saga):
        return None
    faults = []
    for each in [] if fault_list == "no fault" else fault_list.split(","):
        kind, _, site = each.strip().partition(" ")
        if kind not in FAULT_KINDS:
            raise InvalidInput(
                f"The scenario {text!r} has an unknown fault, {kind!r}.{did_you_mean(kind, FAULT_KINDS)}"
            )
        faults.append(PlannedFault(kind, site.strip()))
    return tuple(faults)


@dataclass(slots=True)
class FaultSite:
    """A `FaultSite` is one execution of a task, seen as a place at which faults can be injected.

    `name` is unique to the execution, and `label` is shared by all executions of the same step and item.
    `kinds` are the faults that make sense for the task.
    """

    claimed: ClaimedTask
    name: str
    label: str
    description: str
    kinds: set[FaultKind]
    is_retry: bool
    checkpoints: int = 0
    has_fault: bool = False
    # How many faults the test run had had when the execution began.
    faults_before: int = 0


class FaultInjector:
    """A `FaultInjector` hands out the faults planned for one test run, and notes where more could go."""

    def __init__(self, scenario: Scenario, runs: RunsUnderTest) -> None:
        # The faults injected so far, in order, each with its description.
        self.injected: dict[PlannedFault, str] = {}
        # The places since the latest fault at which a further fault could be injected.
        self.opportunities: list[FaultOpportunity] = []
        self._faults = set(scenario)
        self._runs = runs
        self._executions = Counter[str]()
        self._questions = 0
        self._tasks: set[tuple[str, int]] = set()
        # The faults that last for every attempt, by the task's label and the checkpoint's name, if any.
        self._lasting: dict[tuple[str, str | None], FaultKind] = {}

    def site_of(self, claimed: ClaimedTask) -> FaultSite | None:
        """Returns the point at which faults can be injected into a claimed task, or None if it gets none.

        Only the workflows, steps and compensations of the runs under test get faults.
        """
        state, task = claimed.state, claimed.task
        if task.role not in ("do", "undo") or task.purpose == "hook" or state.id not in self._runs:
            return None
        label = self._runs.label(claimed)
        self._executions[label] = nth = self._executions[label] + 1
        description = self._runs.describe(claimed) + (f", on its execution {nth}," if nth > 1 else "")
        is_retry = (claimed.stream, task.id) in self._tasks
        self._tasks.add((claimed.stream, task.id))
        name = f"{label}#{nth}" if nth > 1 else label
        return FaultSite(claimed, name, label, description, _kinds_for(claimed), is_retry)

    def goes_last(self, site: FaultSite) -> bool:
        """Returns whether the test is to postpone this task until the tasks that can run beside it have.

        Call it only while other tasks are ready.
        """
        if self._inject("last", site.name, site.description):
            return True
        self._add_opportunity(site, site.name, {"last"})
        return False

    def fault_at(self, site: FaultSite) -> FaultKind | None:
        """Returns the fault to inject into this execution, if any."""
        fault = self._fault_for(site.name, site.description, (site.label, None))
        site.has_fault, site.faults_before = fault is not None, len(self.injected)
        return fault

    def fault_at_checkpoint(self, site: FaultSite, name: str) -> FaultKind | None:
        """Returns the fault to inject just before the execution stores this checkpoint, if any."""
        site.checkpoints += 1
        checkpoint_site = f"{site.name}@{site.checkpoints}"
        fault = self._fault_for(
            checkpoint_site, f"checkpoint {name!r} of {site.description}", (site.label, name)
        )
        site.has_fault |= fault is not None
        if not site.has_fault:
            kinds: set[FaultKind] = {"dies", "keeps-failing-after"}
            self._add_opportunity(site, checkpoint_site, kinds if _is_forward(site.claimed) else {"dies"})
        return fault

    def fault_at_question(self, question: Question, kinds: set[FaultKind]) -> FaultKind | None:
        """Returns which of these faults to inject in place of a question's answer, if any."""
        self._questions += 1
        site = f"question({self._questions})" if self._questions > 1 else "question"
        possible = tuple(kind for kind in FAULT_KINDS if kind in kinds)
        for kind in possible:
            if self._inject(kind, site, f"the question {question.question!r}"):
                return kind
        step = f"{question.saga} {without_ids(question.question)} question"
        self.opportunities.append(FaultOpportunity(site, possible, step, False, False))
        return None

    def note_no_fault(self, site: FaultSite, *, completed: bool) -> None:
        """Records that the execution ran without a fault, so that later scenarios can inject one there."""
        kinds = site.kinds if completed else site.kinds - {"fails-after", "keeps-failing-after", "late-fails"}
        # A function that waits with its claim may end after a later fault, which must stay the later one.
        if site.faults_before == len(self.injected):
            self._add_opportunity(site, site.name, kinds)

    def clear_lasting_faults(self) -> None:
        """Stops the injected faults that recur on every attempt, as if an operator had fixed their cause."""
        self._lasting.clear()

    def _fault_for(self, site: str, description: str, task: tuple[str, str | None]) -> FaultKind | None:
        for kind, where in self._faults:
            if where == site and kind not in _INJECTED_ELSEWHERE and self._inject(kind, site, description):
                if kind.startswith("keeps"):
                    self._lasting[task] = kind
                return kind
        return self._lasting.get(task)

    def _inject(self, kind: FaultKind, site: str, description: str) -> bool:
        """Returns whether this fault is planned for this point of the run, and if so notes it as injected."""
        if (fault := PlannedFault(kind, site)) not in self._faults:
            return False
        self.injected[fault] = _DESCRIPTIONS[kind].format(description).rstrip(",").replace(",,", ",")
        self.opportunities.clear()
        return True

    def _add_opportunity(self, site: FaultSite, name: str, kinds: set[FaultKind]) -> None:
        task = site.claimed.task
        step = f"{site.claimed.state.graph.plan.saga} {task.node.plan.name} {task.role}"
        undoes_result = task.of is not None and task.of.phase == "completed"
        ordered = tuple(kind for kind in FAULT_KINDS if kind in kinds)
        self.opportunities.append(FaultOpportunity(name, ordered, step, site.is_retry, undoes_result))


def _is_forward(claimed: ClaimedTask) -> bool:
    """Returns whether a task may fail for good, which a compensation and the steps that it calls may not."""
    return claimed.task.role == "do" and claimed.task.purpose == "forward"


def _kinds_for(claimed: ClaimedTask) -> set[FaultKind]:
    task = claimed.task
    if is_workflow_function(claimed):
        # The function has no effect of its own that could fail or come late.
        return {"dies", "cancel"}
    if task.action.code is None:
        # An external agent's code does not run in a proof, so it has no effects to repeat.
        return {"keeps-failing", "cancel"} if task.role == "do" else set()
    kinds: set[FaultKind] = {"dies", "fails", "fails-after", "late"}
    if task.role == "undo":
        return kinds | {"cancel"}
    if not has_attempts(task):
        kinds -= {"fails", "fails-after"}
    if not _is_forward(claimed):
        return kinds - {"late"}
    kinds |= {"cancel", "keeps-failing", "keeps-failing-after", "late-fails"}
    return kinds | {"declines"} if task.node.plan.pivot else kinds
