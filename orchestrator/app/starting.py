"""Checks what callers give to start runs, all of it before anything is written."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from orchestrator import running
from orchestrator.app import nested
from orchestrator.app.runtime import Runtime
from orchestrator.clock import now_us
from orchestrator.durations import Duration, seconds
from orchestrator.engine import runs
from orchestrator.engine.apart import Apart
from orchestrator.engine.runs import NewRun
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict, InvalidInput, LimitExceeded
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.plan import StepPlan
from orchestrator.events.types import RunStarted, ScheduleSet
from orchestrator.events.upcasting import decode
from orchestrator.limits import (
    MAX_PRIORITY,
    MAX_SCHEDULE_CHARS,
    MAX_STARTS,
    MAX_STARTS_BYTES,
    bounded,
    check_int,
    check_labels,
    check_name,
    check_route,
)
from orchestrator.observing import tracing
from orchestrator.projections.finding import no_such_run
from orchestrator.projections.plans import Plans
from orchestrator.projections.runs import of_streams
from orchestrator.rules import cron
from orchestrator.rules.commands import Start
from orchestrator.rules.graph import Graph
from orchestrator.rules.keys import derive
from orchestrator.saga import faults
from orchestrator.saga.codec import Codec
from orchestrator.saga.program import Program, without_code
from orchestrator.saga.retry import Retry
from orchestrator.saga.saga import Saga
from orchestrator.sizes import Endless, Measure
from orchestrator.store import log, sessions
from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy

T = TypeVar("T")

# About what Python needs for each number, text or container in a value.
_BYTES_A_PART = 32
# Enough for a second try, which spares a start that only shared a commit with a blocked one.
_SHARED_PATIENCE_S = 0.1


class Entry(NamedTuple):
    """One run to start. `what` names its input in an error."""

    input: Any
    id: str | None
    what: str


class Prepared(NamedTuple):
    """Runs whose inputs and ids have been checked."""

    runtime: Runtime
    program: Program
    new: list[NewRun]

    @property
    def ids(self) -> list[str]:
        return [run.stream.removeprefix(RUN_PREFIX) for run in self.new]

    def start(self, session: object = None) -> list[str]:
        """All in one transaction, or none: the caller's own if there is a `session`. Gives their ids."""
        if running.current.get() is None:
            return self._start(session)
        with nested.starting(self.runtime, self.program, self.new, in_session=session is not None) as is_due:
            if is_due:
                self._start(session)
        return self.ids

    def _start(self, session: object) -> list[str]:
        runtime, graph = self.runtime, self.program.graph
        # In the group commit, a long batch would keep this process's workers from renewing their leases.
        if session is None and not (len(self.new) > runs.CHUNK and runtime.database.has_many_writers):
            # So would a start that waits for another of the same id.
            with suppress(Busy):
                return self._start_by(partial(runtime.engine.commit, patience_s=_SHARED_PATIENCE_S), None)
        started = self._start_by(Apart(runtime.engine, session, graph, runtime.actor).commit, session)
        roots = [graph.nodes[name] for name in graph.roots]
        sessions.after_commit(session, runtime.announce, {node.actions[node.first].lane for node in roots})
        return started

    def _start_by(self, commit: Callable[[Callable[[Transaction], Any]], Any], session: object) -> list[str]:
        job = partial(
            runs.start,
            graph=self.program.graph,
            runs=self.new,
            actor=self.runtime.actor,
            lock=session is None,
        )
        try:
            commit(job)
        except Conflict:
            if self.program.input.annotation is Any or not commit(self._adopt_equal_inputs):
                raise
            commit(job)
        return self.ids

    def _adopt_equal_inputs(self, transaction: Transaction) -> bool:
        """Equal inputs can differ as JSON: a set's order, or a field that has gained a default since."""
        codec, commands, adopted = self.program.input, {run.stream: run.command for run in self.new}, False
        for status in of_streams(transaction.connection, transaction.memory.plans, list(commands)):
            command = commands[RUN_PREFIX + status.id]
            if codec.repeats(command.input, status._stored()):
                command.input, adopted = status._stored(), True
        return adopted


def start_together(batch: Sequence[Prepared]) -> list[str]:
    """Runs of any sagas: all in one transaction, or none."""

    def job(transaction: Transaction) -> None:
        for number, (runtime, program, new) in enumerate(batch, 1):
            runs.start(transaction, program.graph, new, runtime.actor)
            if number % runs.CHUNK == 0:
                transaction.unload()

    if batch:
        batch[0].runtime.engine.commit(job)
    return [run_id for each in batch for run_id in each.ids]


def entries(inputs: Iterable[Any], ids: Iterable[str] | None) -> list[Entry]:
    for name, given in (("inputs", inputs), ("ids", () if ids is None else ids)):
        if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
            raise InvalidInput(
                f"{name} must be a list with one item for each run, not {type(given).__name__}."
            )
    values = list(within_limits(inputs, "inputs"))
    names: Sequence[str | None] = [None] * len(values) if ids is None else list(within_limits(ids, "ids"))
    if len(names) != len(values):
        raise InvalidInput(f"There are {len(values):,} inputs but {len(names):,} ids.")
    return [Entry(value, names[index], f"inputs[{index}]") for index, value in enumerate(values)]


def within_limits(rows: Iterable[T], what: str) -> Iterator[T]:
    """Yields what is to be started together, and refuses it as soon as it is too much. It may have no end."""
    measure, size = Measure(MAX_STARTS_BYTES, _BYTES_A_PART), 0
    for row in bounded(rows, what, MAX_STARTS):
        try:
            size += measure.of(row)
        except Endless:
            raise faults.too_deep(f"One of the {what}") from None
        if size > MAX_STARTS_BYTES:
            raise LimitExceeded(
                f"The {what} take more than {MAX_STARTS_BYTES:,} bytes together, which is the limit. "
                "Start them in smaller batches."
            )
        yield row


def prepare(
    runtime: Runtime,
    program: Program,
    wanted: Sequence[Entry],
    labels: Mapping[str, str] | None = None,
    delay: Duration | None = None,
    priority: int = 0,
) -> Prepared:
    saga, codec = program.graph.plan.saga, program.input
    checked_labels = check_labels(labels)
    priority = check_int(priority, "priority", -MAX_PRIORITY, MAX_PRIORITY)
    delay_s = 0.0 if delay is None else seconds(delay, "delay")
    # In a step, a run's id is settled later.
    new, moment_us, spans = [], now_us(), None if running.current.get() else tracing.spans()
    random = os.urandom(24 * len(wanted))
    options = {"labels": checked_labels, "priority": priority, "delay": delay_s}
    for index, (value, given_id, what) in enumerate(wanted):
        stored = _stored_input(runtime, codec, Entry(value, given_id, what))
        entropy = random[index * 24 : index * 24 + 24].hex()
        # In order of time, so that a new run's rows go at the end of each index however large it is.
        run_id = (
            f"{moment_us + index:013x}{entropy[32:43]}"
            if given_id is None
            else check_name(given_id, "The id")
        )
        command = Start(saga, entropy[:32], stored, checked_labels, priority, delay_s, options=options)
        command.trace = spans.begin(saga, run_id) if spans else None
        new.append(NewRun(RUN_PREFIX + run_id, command, may_exist=given_id is not None))
    return Prepared(runtime, program, new)


def _stored_input(runtime: Runtime, codec: Codec, entry: Entry) -> Any:
    """A validator may refuse the input of a repeated start by now, as when a date has passed."""
    try:
        return codec.store(entry.input, entry.what, runtime.max_value_bytes)
    except InvalidInput as error:
        if running.current.get() is not None:
            return nested.Refusal(entry.input, error)
        if entry.id is not None and codec.annotation is not Any:
            streams = [RUN_PREFIX + check_name(entry.id, "The id")]
            for status in runtime.read(lambda connection, plans: of_streams(connection, plans, streams)):
                if codec.repeats(entry.input, status._stored()):
                    return status._stored()
        raise


def with_any_delay(prepared: Prepared) -> Prepared:
    """For `run`, which takes no delay, and may work on a run that was started with one."""
    for run in prepared.new:
        run.command.options = {name: each for name, each in run.command.options.items() if name != "delay"}
    return prepared


def route(prepared: Prepared, step: StepPlan, retry: Retry | None, key: object, assign: str | None) -> None:
    """Of a lone task, whose `step` is as the caller gave it, before any policy file."""
    if assign is not None and step.do.pin is not None:
        raise InvalidInput("Give assign or pin, not both: a pinned task is for that worker alone.")
    command = prepared.new[0].command
    command.key = check_route(key, "The key")
    command.assign = None if assign is None else check_name(assign, "The worker to assign to")
    command.options = {
        "queue": step.do.queue,
        "pin": step.do.pin,
        "requires": step.do.requires,
        "on_failure": step.on_failure,
        "key": command.key,
        "assign": command.assign,
        **{name: value for name, value in step.do.retry if retry and name in retry._given},
        **command.options,
    }


def again(runtime: Runtime, run_id: str, new_id: str | None = None, *, once: bool = False) -> Prepared:
    """A run like this one. It is nobody's child, even if this one is.

    With `once`, its id derives from this run, so that callers who race start the same one.
    """

    def read(connection: Connection, plans: Plans) -> tuple[RunStarted, Graph]:
        for record in log.of_stream(connection, RUN_PREFIX + run_id, limit=1):
            if isinstance(event := decode(record, whole=True), RunStarted):
                return event, plans.whole_graph(connection, event.plan)
        raise no_such_run(RUN_PREFIX + run_id)

    first, graph = runtime.read(read)
    if new_id == run_id:
        raise InvalidInput(f"A rerun of {run_id!r} needs an id of its own.")
    if once:
        new_id = derive(first.seed, "rerun")[:12].hex()
    program = runtime.registry.latest(first.saga) or runtime.registry.tuned(without_code(graph))
    what = f"The input of run {run_id!r}"
    entry = Entry(program.input.decode(first.input, what), new_id, what)
    prepared = prepare(runtime, program, [entry], first.labels)
    command = prepared.new[0].command
    command.priority, command.rerun_of = first.priority, run_id
    command.key, command.assign = first.key, first.assign
    command.options = {"labels": first.labels, "priority": first.priority, "key": first.key}
    return prepared


def recurring(runtime: Runtime, name: str, saga: Saga | str, input: Any, line: str, zone: str) -> ScheduleSet:
    """A schedule's settings. Its runs' ids are its name and their time."""
    if len(check_name(name, "A schedule's name")) > MAX_SCHEDULE_CHARS:
        raise LimitExceeded(
            f"A schedule's name has {len(name)} characters; the limit is {MAX_SCHEDULE_CHARS}."
        )
    line, zone = " ".join(check_name(line, "cron").split()), check_name(zone, "timezone")
    cron.next_after(line, zone, now_us())
    program = runtime.registry.find(saga)
    stored = program.input.store(input, "The input", runtime.max_value_bytes)
    return ScheduleSet(saga=program.graph.plan.saga, input=stored, cron=line, timezone=zone)


def scheduled_plan(runtime: Runtime, saga: str, stored: Any) -> Graph | None:
    """None unless this application has the saga, and that takes a schedule's stored input."""
    if (program := runtime.registry.latest(saga)) is None:
        return None
    try:
        program.input.decode(stored, "The input")
    except InvalidInput:
        return None
    return program.graph
