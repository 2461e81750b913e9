"""This module tracks the runs that get faults in a test: the saga's own run, and the runs that it leads to.

Those are its descendants, and the calls of entities that any of them makes.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from urllib.parse import quote

from orchestrator.coordination.entities.writes import entity_of
from orchestrator.events.descriptions import task_name
from orchestrator.rules.state import RunState, TaskState
from orchestrator.scheduling.claim import ClaimedTask


def escape_name(name: str) -> str:
    """Percent-encodes a saga's or step's name, so that it can be part of a fault scenario's text form."""
    return quote(name, safe="")


def is_workflow_function(claimed: ClaimedTask) -> bool:
    """Returns whether a task runs the function of a workflow or of an entity's handler, and not a step."""
    return claimed.state.graph.plan.workflow and claimed.task.node.index == 0


@dataclass(slots=True)
class _TestedRun:
    """A `_TestedRun` says where one run stands among the runs under test."""

    # The text that begins the labels of the run's tasks.
    path: str
    # The run whose cancel undoes this one. That is the run itself if it is detached or a call of an entity.
    undone_with: str
    # The sagas of the runs that have led to this one, and whose undo does not cover it.
    senders: tuple[str, ...] = ()
    # The tasks of the workflow's function. There is a new one each time the run continues as new.
    function_tasks: set[int] = field(default_factory=set)
    entity_calls: Counter[str] = field(default_factory=Counter)


class RunsUnderTest:
    """`RunsUnderTest` names the tasks of the runs that get faults, in the same way in every scenario."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._runs = {root: _TestedRun("", root)}

    def __contains__(self, run_id: str) -> bool:
        return run_id in self._runs

    def entity_calls(self, states: Iterable[RunState]) -> list[str]:
        """Returns the ids of those of these runs that are under test, and are calls of entities."""
        return [each.id for each in states if each.id in self._runs and entity_of(each)]

    def undone_with(self, run_id: str) -> str:
        """Returns the id of the outermost run whose cancel undoes this run."""
        return self._runs[run_id].undone_with

    def add_started(self, claimed: ClaimedTask, new_runs: Iterable[RunState]) -> None:
        """Numbers the runs that a task has started. `new_runs` are all that appeared during its execution.

        A child's name would not do as a label, because it may differ from one test run to the next.
        """
        if (own := self._runs.get(claimed.state.id)) is None:
            return
        senders, started = (*own.senders, claimed.state.graph.plan.saga), claimed.task.started
        for number, child in enumerate(started.children if started else (), 1):
            if child.id not in self._runs:
                place = (child.id, senders) if child.detached else (own.undone_with, own.senders)
                self._runs[child.id] = _TestedRun(f"{self.label(claimed)}.{number}/", *place)
        for state in filter(entity_of, new_runs):
            own.entity_calls[saga := state.graph.plan.saga] += 1
            path = f"{own.path}{escape_name(saga)}({own.entity_calls[saga]})/"
            self._runs.setdefault(state.id, _TestedRun(path, state.id, senders))

    def round_of(self, claimed: ClaimedTask) -> int:
        """Notes a new claim, and returns which round of its saga the task belongs to.

        A round is one beginning of a saga: its first, or one after it has continued as new, sent a call to
        itself as an entity's handler, or started itself as a detached child.
        """
        if (own := self._runs.get(claimed.state.id)) is None:
            return 1
        if is_workflow_function(claimed):
            own.function_tasks.add(claimed.task.id)
        return max(len(own.function_tasks), 1) + own.senders.count(claimed.state.graph.plan.saga)

    def label(self, claimed: ClaimedTask) -> str:
        """Returns the text that stands for a task in a scenario, such as `round(2)/undo:charge(3)`."""
        own, task = self._runs[claimed.state.id], claimed.task
        rounds = f"round({len(own.function_tasks)})/" if len(own.function_tasks) > 1 else ""
        role = "" if task.role == "do" else f"{task.role}:"
        number = _call_number(task)
        index = "" if task.index is None else f"[{task.index}]"
        return f"{own.path}{rounds}{role}{escape_name(task.node.plan.name)}{number and f'({number})'}{index}"

    def describe(self, claimed: ClaimedTask) -> str:
        """Returns what a task is called in a sentence, with its call or item, its round and its run."""
        own = self._runs.get(claimed.state.id)
        rounds = f" in round {len(own.function_tasks)}" if own and len(own.function_tasks) > 1 else ""
        return self._name(claimed, claimed.task.node.name, claimed.task.index) + rounds

    def describe_code(self, claimed: ClaimedTask) -> str:
        """Returns what a task's function is called in a sentence, whatever the call, item or round."""
        return self._name(claimed, claimed.task.node.plan.name, None)

    def _name(self, claimed: ClaimedTask, step: str, index: int | None) -> str:
        state, is_handler = claimed.state, entity_of(claimed.state) is not None
        if is_workflow_function(claimed):
            return f"{'handler' if is_handler else 'workflow'} {step!r}"
        name = task_name(step, claimed.task.role, index)
        if state.id == self._root or state.id not in self._runs:
            return name
        return f"{name} in {'handler' if is_handler else 'child saga'} {state.graph.plan.saga!r}"


def _call_number(task: TaskState) -> str:
    """Returns "2" for a task of the call "charge#2", and nothing for a first call or a graph's step."""
    return task.node.name.removeprefix(task.node.plan.name).removeprefix("#")
