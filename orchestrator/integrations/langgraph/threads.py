"""This module stores a LangGraph thread as one fact, each of whose versions is one edit of the thread.

The edits are a stored format. Each has an `op`:

- `put` adds a checkpoint, as its difference from its parent, and `writes` adds a task's pending writes.
- `delete` removes some checkpoints, and `clear` removes all of them.
- `stage` holds a turn, which is what one invocation in a run has changed. `keep` adds that turn to the
  thread, and `undo` takes it out again, also from the checkpoints that have followed it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from orchestrator.coordination.facts.api import Facts
from orchestrator.errors import Conflict
from orchestrator.integrations.langgraph.changes import difference, merged, patched
from orchestrator.limits import MAX_PAGE

KEY_PREFIX = "langgraph/"

Edit = dict[str, Any]
# A checkpoint's namespace and id.
Place = tuple[str, str]
# A checkpoint as JSON, without its id and its time.
Body = dict[str, Any]

EMPTY: Body = {"channel_values": {}}


@dataclass(frozen=True, slots=True)
class Saved:
    """A `Saved` is one checkpoint of a thread. One that ends a turn also has the state before that turn."""

    id: str
    time: str
    parent: str | None
    body: Body
    metadata: dict[str, Any]
    turn: str | None = None
    before_turn: Body | None = None


@dataclass(slots=True)
class Thread:
    """A `Thread` is what the first `version` edits of a thread add up to. Its values are never mutated."""

    version: int = 0
    checkpoints: dict[Place, Saved] = field(default_factory=dict)
    # For each checkpoint, by task and index: the task's path, the channel and the value.
    writes: dict[Place, dict[tuple[str, int], tuple[str, str, Any]]] = field(default_factory=dict)
    # For each staged turn and namespace: the state before and after the turn, and the metadata.
    staged: dict[str, dict[str, tuple[Body, Body, dict[str, Any]]]] = field(default_factory=dict)

    def copy(self) -> "Thread":
        return Thread(self.version, dict(self.checkpoints), dict(self.writes), dict(self.staged))

    def latest(self, namespace: str) -> Saved | None:
        id = max((id for each, id in self.checkpoints if each == namespace), default=None)
        return None if id is None else self.checkpoints[namespace, id]

    def latest_body(self, namespace: str) -> Body:
        return saved.body if (saved := self.latest(namespace)) else EMPTY

    def catch_up(self, facts: Facts, thread_id: str, version: int | None = None) -> None:
        """Applies the stored edits that this has not seen, up to `version` if that is given."""
        limit = MAX_PAGE if version is None else version - self.version
        for fact in facts.history(KEY_PREFIX + thread_id, after_version=self.version, limit=limit):
            self.apply(fact.value)

    def append(self, facts: Facts, thread_id: str, make: "Callable[[Thread], Edit | None]") -> None:
        """Stores the edit that `make` returns for the thread as it is. It is made again after a conflict."""
        while True:
            self.catch_up(facts, thread_id)
            if (edit := make(self)) is None:
                return
            try:
                written = facts.put(KEY_PREFIX + thread_id, edit, expected_version=self.version)
            except Conflict:
                continue
            self.apply(written.value)
            return

    def put_edit(self, namespace: str, saved: Saved) -> Edit:
        """Returns the edit that adds a checkpoint."""
        change = difference(self._body_at(namespace, saved.parent), saved.body)
        place = {"namespace": namespace, "id": saved.id, "parent": saved.parent}
        return {"op": "put", **place, "time": saved.time, "change": change, "metadata": saved.metadata}

    def stage_edit(self, turn: str, ends: dict[str, tuple[Body | None, Saved]]) -> Edit:
        """Returns the edit that stages a turn, given how each namespace began and ended.

        A turn whose beginning is None replaces the state, whatever others have done to it.
        """
        changes = {}
        for namespace, (began, ended) in ends.items():
            current = self.latest_body(namespace)
            body = ended.body if began is None else _redone(began, ended.body, current)
            changes[namespace] = {"change": difference(current, body), "metadata": ended.metadata}
        return {"op": "stage", "turn": turn, "namespaces": changes}

    def apply(self, edit: Edit) -> None:
        match edit["op"]:
            case "put":
                body = patched(self._body_at(edit["namespace"], edit["parent"]), edit["change"])
                saved = Saved(edit["id"], edit["time"], edit["parent"], body, edit["metadata"])
                self.checkpoints[edit["namespace"], edit["id"]] = saved
            case "writes":
                self._add_writes(edit)
            case "delete":
                for namespace, id in edit["places"]:
                    self.checkpoints.pop((namespace, id), None)
                    self.writes.pop((namespace, id), None)
            case "clear":
                self.checkpoints, self.writes = {}, {}
            case "stage":
                self.staged[edit["turn"]] = {
                    namespace: (
                        body := self.latest_body(namespace),
                        patched(body, each["change"]),
                        each["metadata"],
                    )
                    for namespace, each in edit["namespaces"].items()
                }
            case "keep":
                self._keep(edit["turn"], edit["id"], edit["time"])
            case "undo":
                for (namespace, _), saved in list(self.checkpoints.items()):
                    if saved.turn == edit["turn"]:
                        self._undo(namespace, saved)
        self.version += 1

    def _body_at(self, namespace: str, id: str | None) -> Body:
        return saved.body if (saved := self.checkpoints.get((namespace, id or ""))) else EMPTY

    def _add_writes(self, edit: Edit) -> None:
        place = edit["namespace"], edit["id"]
        writes = dict(self.writes.get(place, {}))
        for index, channel, value in edit["writes"]:
            # An error, an interrupt and its answer have negative indexes, and replace earlier ones.
            if index < 0 or (edit["task"], index) not in writes:
                writes[edit["task"], index] = edit["path"], channel, value
        self.writes[place] = writes

    def _keep(self, turn: str, id: str, time: str) -> None:
        if any(saved.turn == turn for saved in self.checkpoints.values()):
            return
        for namespace, (began, ended, metadata) in self.staged.get(turn, {}).items():
            parent, current = self.latest(namespace), self.latest_body(namespace)
            body = _redone(began, ended, current)
            self.checkpoints[namespace, id] = Saved(
                id, time, parent.id if parent else None, body, metadata, turn, current
            )

    def _undo(self, namespace: str, undone: Saved) -> None:
        assert undone.before_turn is not None
        after, before = undone.body["channel_values"], undone.before_turn["channel_values"]

        def without_turn(body: Body) -> Body:
            return body | {"channel_values": merged(after, before, body["channel_values"], overwrites=False)}

        del self.checkpoints[namespace, undone.id]
        self.writes.pop((namespace, undone.id), None)
        followers = {undone.id}
        for place, saved in list(self.checkpoints.items()):
            if place[0] == namespace and saved.parent in followers:
                followers.add(saved.id)
                self.checkpoints[place] = replace(
                    saved,
                    parent=undone.parent if saved.parent == undone.id else saved.parent,
                    body=without_turn(saved.body),
                    before_turn=saved.before_turn and without_turn(saved.before_turn),
                )


def _redone(began: Body, ended: Body, current: Body) -> Body:
    """Returns the state after a turn, together with what others have changed since the turn began."""
    values = (each["channel_values"] for each in (began, ended, current))
    return ended | {"channel_values": merged(*values, overwrites=True)}
