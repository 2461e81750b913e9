"""Cuts the engine off from all that a seed does not decide: clocks, entropy, threads, host and environment.

It replaces the names that the engine's modules have imported. So the product needs no hooks, and pytest and
the standard library keep the real things.
"""

import asyncio
import getpass
import itertools
import logging
import os
import queue
import random
import secrets
import socket
import sys
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import orchestrator.app.orchestrator  # noqa: F401 (imports every module that a simulation runs)
from orchestrator import OrchestratorError, backoff, clock
from orchestrator.engine.chunk_notifier import Watch
from orchestrator.observability import error_text
from orchestrator.worker import event_loop, paused_passes, poller, settings
from tests.simulator.actors.function_bodies import FORESEEN
from tests.simulator.environment import event_loops, threads
from tests.simulator.environment.scheduler import current_fiber

_LAYERS = tuple(
    f"orchestrator.{name}"
    for name in (
        "async_wrappers",
        "app",
        "backoff",
        "coordination",
        "engine",
        "history",
        "maintenance",
        "queries",
        "read_timeouts",
        "scheduling",
        "store",
        "thread_pool",
        "worker",
    )
)
# In place of 15 s, which a guest that crashes would leave the others to spend on heartbeats.
_GUEST_LEASE_S = 1.5
# In place of a minute, so that a function stays alive through some waits and is replayed after others.
_MAX_PAUSE_S = 0.5


class Isolation:
    """Patching takes longer than a seed, so one of these serves many. `begin` turns it to the next."""

    def begin(self, seed, scheduler, complain):
        self.scheduler, self.complain = scheduler, complain
        self.entropy = random.Random(f"entropy {seed}")
        self.serial = itertools.count(1)
        self.loops = event_loop.SHARED = event_loops.SharedLoops(scheduler)

    def stand_ins(self):
        """Pairs of a real thing and what takes its place."""

        def steady():
            return self.scheduler.now

        def sleep(seconds):
            self.scheduler.park(seconds)

        def on_fibers(kind):
            return lambda *arguments, **options: kind(self.scheduler, *arguments, **options)

        def like(module, **own):
            return module, SimpleNamespace(**vars(module) | own)

        class FiberFuture(Future):
            def result(future, timeout=None):
                threads.wait(self.scheduler, [future], timeout)
                return super().result(0)

        real_guest = settings.for_one_run
        return [
            (real_guest, lambda run_id: replace(real_guest(run_id), lease_s=_GUEST_LEASE_S)),
            (clock.steady, steady),
            (clock.now_us, lambda: self.scheduler.now_us()),
            (time.thread_time, steady),
            like(queue, SimpleQueue=on_fibers(threads.Queue)),
            (ThreadPoolExecutor, threads.InlineExecutor),
            (Future, FiberFuture),
            (wait, on_fibers(threads.wait)),
            (paused_passes.MAX_PAUSE_S, _MAX_PAUSE_S),
            (backoff._jitter, SimpleNamespace(random=lambda: self.entropy.random())),
            (settings._serial, iter(lambda: next(self.serial), None)),
            like(time, sleep=sleep, monotonic=steady),
            like(
                threading,
                local=threads.Local,
                current_thread=current_fiber,
                Lock=on_fibers(threads.Lock),
                RLock=on_fibers(threads.RLock),
                Event=on_fibers(threads.Event),
                Thread=on_fibers(threads.Thread),
            ),
            like(
                os,
                urandom=lambda size: self.entropy.randbytes(size),
                getpid=lambda: 1,
                fsync=lambda descriptor: None,
                environ={"ORCHESTRATOR_TAGS": "gpu"},
            ),
            like(secrets, token_hex=lambda size: self.entropy.randbytes(size).hex()),
            like(socket, gethostname=lambda: "guest"),
            like(getpass, getuser=lambda: "client"),
        ]


def _unless_foreseen(error, frames):
    """A traceback is slow to make, and its paths would tie the log to one checkout."""
    foreseen = isinstance(error, (OrchestratorError, ConnectionError, *FORESEEN))
    if foreseen or not isinstance(error, Exception):
        return type(error).__name__
    return "".join(traceback.format_exception(type(error), error, frames))


class _Complaints(logging.Handler):
    def __init__(self, isolation):
        super().__init__()
        self._isolation = isolation

    def emit(self, record):
        self._isolation.complain(record)


def _registering_loops(isolation):
    """No simulated step has a client that is bound to a loop, and the search for one covers the real heap."""
    real = event_loop.Loop.submit

    def submit(loop, coroutine):
        isolation.loops.used[loop] = None
        isolation.loops.coroutines.append(coroutine)
        return real(loop, coroutine)

    return patch.multiple(event_loop.Loop, submit=submit, has_clients=lambda _: False)


@contextmanager
def isolated():
    isolation = Isolation()
    stand_ins = {id(real): stand_in for real, stand_in in isolation.stand_ins()}
    modules = [module for name, module in sys.modules.items() if name.startswith(_LAYERS)]
    logger = logging.getLogger("orchestrator")
    with ExitStack() as stack:
        for module in modules:
            for name, value in list(vars(module).items()):
                if id(value) in stand_ins:
                    stack.enter_context(patch.object(module, name, stand_ins[id(value)]))
        own = {"new_event_loop": lambda: event_loops.EventLoop(isolation.scheduler), "Task": event_loops.Task}
        on_fibers = SimpleNamespace(**vars(asyncio) | own)
        stack.enter_context(patch.multiple(event_loop, asyncio=on_fibers, SHARED=None))
        stack.enter_context(_registering_loops(isolation))
        # Loops that begin and end in any order do not put back the hooks that they have found.
        stack.callback(sys.set_asyncgen_hooks, *sys.get_asyncgen_hooks())
        stack.enter_context(patch.object(error_text, "traceback_of", _unless_foreseen))
        # Readers wait in a set, where their order would depend on their addresses.
        stack.enter_context(patch.object(Watch, "__hash__", lambda _: 0))
        # A simulated worker has few slots, and its commits should still overlap.
        stack.enter_context(patch.object(poller, "_MIN_OVERLAPPING_REPORTS", 1))
        stack.enter_context(patch.multiple(logger, handlers=[_Complaints(isolation)], propagate=False))
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.WARNING)
        yield isolation
