"""The part of the application that starts runs: at once, later, or by a schedule."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, get_args
from uuid import UUID

from orchestrator.app import starting
from orchestrator.app.run import Run
from orchestrator.app.runtime import Runtime
from orchestrator.app.starting import Entry
from orchestrator.durations import Duration
from orchestrator.engine import schedules
from orchestrator.errors import DefinitionError
from orchestrator.events.plan import OnFailure
from orchestrator.limits import check_choice, check_name, check_names
from orchestrator.projections import registers
from orchestrator.projections.registers import ScheduleStatus
from orchestrator.saga.codec import plain
from orchestrator.saga.program import lone_task
from orchestrator.saga.retry import Retry
from orchestrator.saga.saga import Saga
from orchestrator.store.sessions import AnySession
from orchestrator.twins import awaitable


class Launching:
    _runtime: Runtime

    def start(
        self,
        saga: Saga | str,
        input: Any = None,
        *,
        id: str | None = None,
        labels: Mapping[str, str] | None = None,
        delay: Duration | None = None,
        priority: int = 0,
        session: "AnySession | None" = None,
    ) -> Run:
        """Record a run for workers to take. The same id, input and options again give the same run.

        With `session`, it is part of the caller's transaction, and exists only once that commits.
        """
        program, entry = self._runtime.registry.find(saga), Entry(input, id, "The input")
        prepared = starting.prepare(self._runtime, program, [entry], labels, delay, priority)
        return Run(self._runtime, *prepared.start(session))

    def start_many(
        self,
        saga: Saga | str,
        inputs: Iterable[Any],
        *,
        ids: Iterable[str] | None = None,
        labels: Mapping[str, str] | None = None,
        priority: int = 0,
        session: "AnySession | None" = None,
    ) -> list[Run]:
        """Start a run for each input in one transaction: all of them, or on any error none."""
        program, entries = self._runtime.registry.find(saga), starting.entries(inputs, ids)
        prepared = starting.prepare(self._runtime, program, entries, labels, None, priority)
        return [Run(self._runtime, run_id) for run_id in prepared.start(session)]

    def enqueue(
        self,
        name: str,
        input: Any = None,
        *,
        queue: str = "default",
        id: str | None = None,
        priority: int = 0,
        delay: Duration | None = None,
        retry: Retry | None = None,
        on_failure: OnFailure = "compensate",
        assign: str | None = None,
        pin: str | None = None,
        requires: Iterable[str] = (),
        key: str | int | UUID | None = None,
        labels: Mapping[str, str] | None = None,
        session: "AnySession | None" = None,
    ) -> Run:
        """A lone task for an outside agent to `claim`, as a run with one step of that name.

        `assign` puts it in an agent's backlog, open to stealing. With `pin`, only that agent may claim it.
        """
        name, queue = check_name(name, "The task's name"), check_name(queue, "The queue's name")
        on_failure = check_choice(
            on_failure, "on_failure of a lone task", get_args(OnFailure), DefinitionError
        )
        tags, pin = (
            tuple(check_names(requires, "A tag in requires")),
            None if pin is None else check_name(pin, "pin"),
        )
        task = lone_task(name, queue, retry, on_failure, tags, pin)
        program = self._runtime.registry.tuned(task)
        entry = Entry(plain(input, "The input", self._runtime.max_value_bytes), id, "The input")
        prepared = starting.prepare(self._runtime, program, [entry], labels, delay, priority)
        starting.route(prepared, task.graph.plan.steps[0], retry, key, assign)
        return Run(self._runtime, *prepared.start(session))

    def schedule(
        self, name: str, saga: Saga | str, input: Any = None, *, cron: str, timezone: str = "UTC"
    ) -> None:
        """Have workers start the saga at each time of `cron`. The same name again replaces its settings."""
        wanted = starting.recurring(self._runtime, name, saga, input, cron, timezone)
        graph, actor = self._runtime.registry.find(saga).graph, self._runtime.actor
        plan_for = partial(starting.scheduled_plan, self._runtime)
        self._runtime.engine.commit(
            partial(schedules.put, name=name, wanted=wanted, graph=graph, plan_for=plan_for, actor=actor)
        )

    def unschedule(self, name: str) -> None:
        """End a recurring start. The runs that it has started go on."""
        name = check_name(name, "A schedule's name")
        self._runtime.engine.commit(partial(schedules.remove, name=name, actor=self._runtime.actor))

    def schedules(self) -> list[ScheduleStatus]:
        """The recurring starts that any application has recorded."""
        return self._runtime.read(lambda connection, _: registers.schedules(connection))

    astart = awaitable(start)
    astart_many = awaitable(start_many)
    aenqueue = awaitable(enqueue)
    aschedule = awaitable(schedule)
    aunschedule = awaitable(unschedule)
    aschedules = awaitable(schedules)
