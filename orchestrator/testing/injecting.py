"""Names the executions of one scenario, gives each its fault, and notes where others could strike."""

from collections import Counter
from dataclasses import dataclass

from orchestrator.engine.taking import Grant
from orchestrator.rules.failing import has_attempts
from orchestrator.rules.naming import task_name
from orchestrator.rules.state import RunState, Task
from orchestrator.testing.faults import KINDS, Fault, Kind, Opening, Scenario, escaped, in_words


@dataclass(slots=True)
class Site:
    """One execution. `label` is the same for all those of a step's item, and `kinds` are what suits it."""

    grant: Grant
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
        self.struck: dict[Fault, str] = {}
        # The openings after the latest fault.
        self.openings: list[Opening] = []
        self._faults = set(scenario)
        self._paths = {root: ""}
        self._executions = Counter[str]()
        self._tasks: set[tuple[str, int]] = set()
        # The faults that last every attempt, by a task's label and perhaps its checkpoint's name.
        self._lasting: dict[tuple[str, str | None], Kind] = {}

    def site_of(self, grant: Grant) -> Site | None:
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
        return Site(grant, f"{label}#{nth}" if nth > 1 else label, label, words, _kinds_for(task), is_retry)

    def within(self, state: RunState) -> str:
        return f" in child saga {state.graph.plan.saga!r}" if self._paths.get(state.id) else ""

    def adopt_children(self, state: RunState, task: Task) -> None:
        """By number, since a child's name may differ between scenarios."""
        if task.brood is not None and state.id in self._paths:
            for number, child in enumerate(task.brood.children, 1):
                self._paths.setdefault(child.id, f"{self._paths[state.id]}{_label(task)}.{number}/")

    def goes_last(self, site: Site) -> bool:
        """Asked while others are ready beside it."""
        if self._strikes("last", site.name, site.words):
            return True
        self._open(site, site.name, {"last"})
        return False

    def fault_at(self, site: Site) -> Kind | None:
        fault = self._fault(site.name, site.words, (site.label, None))
        site.has_fault = fault is not None
        return fault

    def fault_at_checkpoint(self, site: Site, name: str) -> Kind | None:
        site.checkpoints += 1
        within = f"{site.name}@{site.checkpoints}"
        fault = self._fault(within, f"checkpoint {name!r} of {site.words}", (site.label, name))
        site.has_fault |= fault is not None
        if not site.has_fault:
            self._open(site, within, site.kinds & {"dies", "keeps-failing-after"})
        return fault

    def passed(self, site: Site, *, completed: bool) -> None:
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
        if (fault := Fault(kind, site)) not in self._faults:
            return False
        self.struck[fault] = in_words(fault, words).rstrip(",").replace(",,", ",")
        self.openings.clear()
        return True

    def _open(self, site: Site, name: str, kinds: set[Kind]) -> None:
        task = site.grant.task
        step = f"{site.grant.state.graph.plan.saga} {task.node.name} {task.role}"
        undoes_result = task.of is not None and task.of.phase == "completed"
        ordered = tuple(kind for kind in KINDS if kind in kinds)
        self.openings.append(Opening(name, ordered, step, site.is_retry, undoes_result))


def _label(task: Task) -> str:
    index = "" if task.index is None else f"[{task.index}]"
    return f"{'' if task.role == 'do' else task.role + ':'}{escaped(task.node.name)}{index}"


def _kinds_for(task: Task) -> set[Kind]:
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
