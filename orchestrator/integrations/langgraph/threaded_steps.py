"""This module calls steps from the threads in which a sync graph runs its nodes and tools.

A thread that waits for a step ends the whole pass, and the other threads' nodes would then stop halfway and
run again. So the thread starts its step, and waits until each of the others has ended or has started one too.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from orchestrator.async_wrappers import current_task
from orchestrator.saga.called_step import CalledStep
from orchestrator.worker.context.context import AttemptContext

# Another node may be waiting for a lock that the calling node holds.
_MAX_WAIT_S = 60


@dataclass(slots=True, eq=False)
class _Work:
    """A `_Work` is a running node or tool. It is idle while it waits for a step, or for those inside it."""

    outer: "_Work | None"
    waits: int = 0


class _Pass:
    """A `_Pass` holds the nodes and tools that are running in one pass of a function."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.running: set[_Work] = set()

    def is_idle(self) -> bool:
        return all(work.waits for work in self.running)


_passes: "WeakKeyDictionary[AttemptContext, _Pass]" = WeakKeyDictionary()
_work: ContextVar[_Work | None] = ContextVar("langgraph_work", default=None)


@contextmanager
def working(ctx: AttemptContext) -> Iterator[None]:
    """Keeps other threads from ending the pass while the block runs a node or a tool."""
    shared, work = _passes.setdefault(ctx, _Pass()), _Work(_work.get())
    with shared.changed:
        shared.running.add(work)
        if work.outer is not None:
            work.outer.waits += 1
    token = _work.set(work)
    try:
        yield
    finally:
        _work.reset(token)
        with shared.changed:
            shared.running.remove(work)
            if work.outer is not None:
                work.outer.waits -= 1
            shared.changed.notify_all()


def call_step(ctx: AttemptContext, step: CalledStep[..., Any], arguments: dict[str, Any]) -> Any:
    """Calls a step from any thread, and returns its result."""
    work, calls = _work.get(), ctx._step_calls
    if work is None or ctx._record.is_main_flow() or current_task() is not None:
        return calls._call_blocking(step, (), arguments)
    name, shared = calls.start(step, (), arguments).name, _passes[ctx]
    del calls.unobserved[name]
    if ctx._record.outcome_of(name) is None:
        with shared.changed:
            work.waits += 1
            shared.changed.notify_all()
            shared.changed.wait_for(shared.is_idle, _MAX_WAIT_S)
            work.waits -= 1
            # The lock keeps a new node from beginning just before the pass ends.
            ctx._calls.suspension.outcome(name)
    return calls.result_of(step, name)
