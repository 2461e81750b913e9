"""This module records the calls that a node makes, and remembers them for when LangGraph enters it again.

After an `interrupt`, and for a retry policy, LangGraph runs a node again from its first line. The node then
gets the results of the model calls, tools and steps that it has already made.
"""

import asyncio
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from langgraph.types import Interrupt

from orchestrator.integrations.langgraph.failures import ends_attempt
from orchestrator.integrations.langgraph.questions import Stop
from orchestrator.integrations.langgraph.texts import Texts
from orchestrator.integrations.recording import running_context
from orchestrator.rules.seeds_and_hashes import digest
from orchestrator.worker.context.context import AttemptContext


class ModelAnswer(NamedTuple):
    """A `ModelAnswer` names a stored model call, and the stream that has its text.

    If the node cannot use the answer, it stores a checkpoint named `mark`, so that a retry asks again.
    """

    mark: str
    call: str
    stream: str | None


@dataclass(slots=True, eq=False)
class NodeTask:
    """A `NodeTask` is one node's work in one step of a graph. `key` is the same in every pass."""

    key: str
    node: str
    # How often the node has stopped at an interrupt, and how often it has failed since then.
    stops: int = 0
    failures: int = 0
    has_stopped_in_subgraph: bool = False
    # All that it has asked, and the interrupts at which it stopped last.
    asked: list[Stop] = field(default_factory=list)
    interrupts: tuple[Interrupt, ...] = ()
    # The results of its calls as JSON, and the keys of those that no interrupted entry has stored yet.
    results: dict[str, Any] = field(default_factory=dict)
    unstored: list[str] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Invocation:
    """An `Invocation` holds what a graph and its subgraphs share while the graph is invoked, in one pass."""

    ctx: AttemptContext
    tasks: dict[str, NodeTask] = field(default_factory=dict)
    # The interrupts that have no answer yet, by LangGraph's id, which differs from pass to pass.
    stops: dict[str, Stop] = field(default_factory=dict)
    texts: Texts = field(default_factory=Texts)

    def current_texts(self) -> Texts:
        """Returns the texts of the node that is running the caller, or else those of the whole invocation."""
        return self.texts if (entry := current_entry()) is None else entry.texts


class NodeEntry:
    """A `NodeEntry` is one execution of a node's function.

    With `is_repeat`, an earlier pass has made all its calls, and it only rebuilds the state of a subgraph.
    """

    def __init__(
        self, invocation: Invocation, task: NodeTask, namespace: str, stream: str | None, *, is_repeat: bool
    ) -> None:
        self.invocation, self.stream = invocation, stream
        self.task, self.namespace, self.is_repeat = task, namespace, is_repeat
        self.texts = Texts(invocation.current_texts())
        # An error that the node must end with, even if its code has caught it.
        self.failure: Exception | None = None
        # This is None unless the node's latest call was to a model.
        self.latest_answer: ModelAnswer | None = None
        self.model_calls: set[asyncio.Task[Any]] = set()
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def number(self, identity: Any) -> str:
        """Returns a key for a call, which tells it apart from the entry's earlier calls of that identity."""
        stem = digest(identity)[:16]
        with self._lock:
            self._counts[stem] += 1
            return f"{stem} {self._counts[stem]}"

    @contextmanager
    def calling(self, identity: Any) -> Iterator[str]:
        if self.failure is not None:
            raise self.failure
        self.latest_answer = None
        try:
            yield self.number(identity)
        except Exception as error:
            if ends_attempt(error):
                self.failure = self.failure or error
            raise

    def keep(self, key: str, result: Any) -> None:
        self.task.results[key] = result
        self.task.unstored.append(key)


_entry: ContextVar[NodeEntry | None] = ContextVar("langgraph_node_entry", default=None)


def current_entry() -> NodeEntry | None:
    """Returns the entry of the durable graph's node that is running the caller, if there is one."""
    entry = _entry.get()
    return entry if entry is not None and entry.invocation.ctx is running_context() else None


@contextmanager
def entered(entry: NodeEntry) -> Iterator[None]:
    token = _entry.set(entry)
    try:
        yield
    finally:
        _entry.reset(token)


def once(identity: Any, call: Callable[[], Any], recorder: Callable[[Any], Any] | None = None) -> Any:
    """Returns the JSON result of `call`, or the result that it had in an earlier entry of the running node.

    `recorder` makes the call as a checkpoint. A call of a step needs none.
    """
    if (entry := current_entry()) is None:
        return recorder(call) if recorder else call()
    with entry.calling(identity) as key:
        if key not in entry.task.results:
            entry.keep(key, recorder(call) if recorder and not entry.is_repeat else call())
        return entry.task.results[key]


async def aonce(
    identity: Any, call: Callable[[], Awaitable[Any]], recorder: Callable[[Any], Awaitable[Any]] | None = None
) -> Any:
    """The async counterpart of `once`."""
    if (entry := current_entry()) is None:
        return await (recorder(call) if recorder else call())
    with entry.calling(identity) as key:
        if key not in entry.task.results:
            entry.keep(key, await (recorder(call) if recorder and not entry.is_repeat else call()))
        return entry.task.results[key]
