"""Puts an application on a scratch log for the length of a proof, with its own sagas, policies and deps."""

import asyncio
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from sqlmodel import Session

from orchestrator.app.orchestrator import Orchestrator
from orchestrator.engine.engine import Engine
from orchestrator.engine.sharing import SharedCommits, in_session
from orchestrator.engine.taking import Grant
from orchestrator.projections.plans import Plans
from orchestrator.rules.commands import Checkpoint
from orchestrator.saga.policies.applying import Policies, Scope
from orchestrator.saga.program import Program
from orchestrator.saga.registry import Registry
from orchestrator.store.database import Database
from orchestrator.testing.scratch import Scratch
from orchestrator.workers import lifespan
from orchestrator.workers.eventloop import EventLoop
from orchestrator.workers.host import Host
from orchestrator.workers.threads import Threads


class Stage:
    def __init__(self, app: Orchestrator, home: Database, scratch: Scratch, loop: EventLoop) -> None:
        self.app = app
        self.scratch = scratch
        self.loop = loop
        self.deps: Any = None
        self.is_called_off: Callable[[], bool] = bool
        self._home = home
        self._plans = Plans()

    def clear(self) -> Host:
        """For the next scenario. Gives what its attempts are run with."""
        self.scratch.empty()
        runtime = self.app._runtime
        runtime.use(self.scratch)
        runtime.engine.memory.plans = self._plans
        runtime.engine.shared = _AtHome(self._home, runtime.engine)
        return replace(runtime.host, threads=_ThisThread())

    def users_objects(self) -> Iterator[tuple[str, object]]:
        """Those from which the steps' own data can be reached, each with a name."""
        yield "ctx.deps", self.deps
        registry = self.app._runtime.registry
        for code in registry.codes():
            if program := registry.program(code.saga, code.version):
                yield "", program.functions[code].call

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """A user's function, sync or async."""
        value = function(*arguments)
        return self.loop.submit(value).result() if inspect.iscoroutine(value) else value


@contextmanager
def staged(app: Orchestrator | None, borrowed: asyncio.AbstractEventLoop | None) -> Iterator[Stage]:
    """The application itself is moved, and not a copy, so that steps and checks which name it follow."""
    with ExitStack() as stack:
        app = app or stack.enter_context(Orchestrator(":memory:"))
        runtime, scratch = app._runtime, Scratch()
        stack.callback(scratch.discard)
        stage = Stage(app, runtime.database, scratch, stack.enter_context(closing(EventLoop(borrowed))))
        stack.enter_context(runtime.detached(_WithoutJitter(runtime.registry), scratch))
        deps = stack.enter_context(lifespan.entered(runtime.host.lifespan, stage.loop))
        stage.deps = runtime.host.deps if deps is None else deps
        yield stage


class _WithoutJitter(Registry):
    """Each scenario has new keys, and jitter derives from the same seed. A replay would go another way."""

    def __init__(self, registry: Registry) -> None:
        vars(self).update(vars(registry), _sagas=dict(registry._sagas))
        self._steady = Policies(Scope({"retry": {"jitter": False}, "undo_retry": {"jitter": False}}))

    def tuned(self, program: Program) -> Program:
        return self._steady.apply(replace(super().tuned(program), own=frozenset()))


class _AtHome(SharedCommits):
    """`ctx.transaction` writes where the user's tables are. No fault is injected between the two commits."""

    def __init__(self, home: Database, engine: Engine) -> None:
        self._database = home
        self._engine = engine

    def commit(self, grant: Grant, actor: str, name: str, work: Callable[[Session], Checkpoint]) -> Any:
        # Only a database that has been opened can be lent.
        self._database.read(lambda _: None)
        with self._database.lend() as caller:
            command = in_session(caller, work)
            self._engine.commit(lambda own: own.execute(own.get(grant.stream), command, actor))
        return command.value


class _ThisThread(Threads):
    def submit(self, job: Callable[[], None]) -> None:
        job()
