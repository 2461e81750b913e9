"""This module checks that the parents and children in an export agree with one another.

A child's first event says what it inherits from its parent, and a parent's sums include what its children
have spent. Runs are exported in the order of their ids, so either of the two may come first.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from orchestrator.events import types
from orchestrator.events.snapshots import RunSnapshot
from orchestrator.events.types import Payload
from orchestrator.rules.state import RunState

# A parent and its children add the same amounts in another order, and so round differently.
_TOLERANCE = 1e-6


class _Side(NamedTuple):
    """A `_Side` is what either a parent or its child has recorded about the child.

    `after` has the names and ids of the siblings that the child comes after. A compacted parent has forgotten
    which those are, so it lists all its children.
    """

    is_child: bool
    after: Collection[tuple[str, str]]
    has_budget: bool


class RunTreeChecker:
    """A run tree checker takes an export's runs one at a time, and raises `ValueError` if two disagree."""

    def __init__(self) -> None:
        # By (root, parent, child): the side of the one of the two runs that the export has shown so far.
        self._unmatched: dict[tuple[str, str, str], _Side] = {}
        # Each (root, run) whose snapshot may leave out the children from before the run continued as new.
        self._may_omit_children: set[tuple[str, str]] = set()
        # By a run's id: the sums of its children, and the part of its own sums that is left for them. That
        # part is only an upper bound if the run's own spending is among its archived events.
        self._spent_by_children = defaultdict[str, Counter[str]](Counter)
        self._left_for_children: dict[str, tuple[Mapping[str, float], bool]] = {}
        self._begin_run()

    def _begin_run(self) -> None:
        # A run's state forgets its children when it continues as new, so they are taken from the events.
        self._spawned: dict[str, types.ChildSpawned] = {}
        self._own_spending = Counter[str]()
        self._has_all_events = True

    def add_event(self, run_id: str, event: Payload, number: int) -> None:
        """Notes the current run's next event. `number` counts its exported events, from 1."""
        match event:
            case types.ChildSpawned():
                self._spawned[event.child] = event
            case types.Spent(refused=False):
                self._own_spending.update(event.amounts)
            case types.DescendantSpent() if event.run == run_id:
                self._own_spending.update(event.amounts)
            case RunSnapshot():
                self._has_all_events &= event.through < number

    def end_run(self, state: RunState) -> None:
        """Compares the current run, whose final state this is, with its relatives that have come before."""
        lineage, spawned = state.lineage, self._spawned
        root = lineage.root if lineage else state.id
        siblings = {(child.name, child.id) for child in state.children.values()}
        names = {child: name for name, child in siblings} | {id: each.name for id, each in spawned.items()}
        for child in names:
            after = [(names[each], each) for each in spawned[child].after] if child in spawned else siblings
            self._match((root, state.id, child), _Side(False, after, state.has_budget))
        if lineage:
            self._match((root, lineage.parent, state.id), _Side(True, lineage.after, lineage.has_budget))
            if state.spent:
                self._spent_by_children[lineage.parent].update(state.spent)
        if state.snapshot_version and state.has_new_input and state.graph.plan.workflow:
            self._may_omit_children.add((root, state.id))
        if state.spent or self._own_spending:
            left = Counter(state.spent)
            left.subtract(self._own_spending)
            self._left_for_children[state.id] = left, self._has_all_events
        self._begin_run()

    def finish(self) -> None:
        """Makes the checks that need all of the export's runs."""
        for link, side in self._unmatched.items():
            if not (side.is_child and link[:2] in self._may_omit_children):
                raise ValueError(
                    f"run {link[1]!r} and its child {link[2]!r} are not both in the export, or disagree"
                )
        for run in sorted(self._left_for_children.keys() | self._spent_by_children.keys()):
            left, is_exact = self._left_for_children.get(run, ({}, True))
            spent = self._spent_by_children.get(run, Counter())
            for name in sorted({*left, *spent}):
                excess, allowed = left.get(name, 0) - spent[name], _TOLERANCE * max(spent[name], 1)
                if excess < -allowed or (is_exact and excess > allowed):
                    raise ValueError(
                        f"run {run!r} and its children disagree on what they have spent of {name!r}"
                    )

    def _match(self, link: tuple[str, str, str], side: _Side) -> None:
        if (other := self._unmatched.pop(link, None)) is None:
            self._unmatched[link] = side
            return
        child, parent = (side, other) if side.is_child else (other, side)
        pair = f"run {link[1]!r} and its child {link[2]!r}"
        if not set(child.after).issubset(parent.after):
            raise ValueError(f"{pair} disagree on which runs the child comes after")
        if child.has_budget != parent.has_budget:
            raise ValueError(f"{pair} disagree on whether a budget limits the child")
