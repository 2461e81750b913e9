"""Checks what callers give to start runs, all of it before anything is written.

MERGED: Runs that a step starts. Their ids derive from the step's task, so that no later pass starts them
again.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from orchestrator import current_attempt
from orchestrator.app.runtime import Runtime
from orchestrator.clock import now_us
from orchestrator.current_attempt import CallArguments, NestedRequest
from orchestrator.durations import Duration, seconds
from orchestrator.engine import runs
from orchestrator.engine.external_transaction import ExternalTransaction
from orchestrator.engine.runs import NewRun
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict, InvalidInput, LimitExceeded
from orchestrator.events.catalog import decode
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.plan import StepPlan
from orchestrator.events.types import RunStarted, ScheduleSet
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
from orchestrator.observability import tracing
from orchestrator.queries.plans import Plans
from orchestrator.queries.run_search import no_such_run
from orchestrator.queries.runs import of_streams
from orchestrator.rules import cron
from orchestrator.rules.commands import StartRun
from orchestrator.rules.derived_keys import derive, digest
from orchestrator.rules.graph import Graph
from orchestrator.rules.lanes import brief
from orchestrator.saga import codec_errors
from orchestrator.saga.codec import Codec
from orchestrator.saga.program import Program, without_code
from orchestrator.saga.retry import Retry
from orchestrator.saga.saga import Saga
from orchestrator.store import caller_session, log
from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy
from orchestrator.value_size import Endless, Measure


class RejectedInput(NamedTuple):
    """In place of an input that its validators refuse now, though an earlier pass may have stored it."""

    input: Any
    error: InvalidInput


@contextmanager
def starting(runtime: Runtime, program: Program, new: list[NewRun], *, in_session: bool) -> Iterator[bool]:
    """Gives whether they have yet to be started."""
    saga, codec = program.graph.plan.saga, program.input
    given = [run.stream.removeprefix(RUN_PREFIX) for run in new if run.may_exist]

    def stored() -> dict[str, Any]:
        streams = [run.stream for run in new]
        found = runtime.read(lambda connection, plans: list(of_streams(connection, plans, streams)))
        inputs = {RUN_PREFIX + status.id: status._stored() for status in found}
        return {stream: inputs[stream] for stream in streams if stream in inputs}

    def settle_refusals() -> None:
        refused = [run for run in new if isinstance(run.command.input, RejectedInput)]
        earlier = stored() if refused else {}
        for run in refused:
            if run.stream not in earlier or not codec.repeats(run.command.input.input, earlier[run.stream]):
                raise run.command.input.error
            run.command.input = earlier[run.stream]

    def same(earlier: list[Any]) -> bool:
        inputs = [run.command.input for run in new]
        return not earlier or (len(earlier) == len(inputs) and all(map(codec.repeats, inputs, earlier)))

    def asked(request: NestedRequest) -> CallArguments:
        for index, run in enumerate(new):
            if not run.may_exist:
                run_id = f"{request.at_us:013x}{digest(request.token, index)[:19]}"
                run.stream, run.may_exist = RUN_PREFIX + run_id, True
        settle_refusals()
        return CallArguments([run.command.input for run in new], lambda: [*stored().values()], same)

    stem = f"start {brief(saga)}" + (f" as {brief(' '.join(given))}" if given else "")
    inputs = [
        repr(each.input) if isinstance(each := run.command.input, RejectedInput) else each for run in new
    ]
    with current_attempt.requesting(stem, inputs, asked, in_session=in_session) as request:
        settle_refusals()
        is_due = request is None or not request.is_done
        if is_due and (spans := tracing.spans()):
            for run in new:
                run.command.trace = spans.begin(saga, run.stream.removeprefix(RUN_PREFIX))
        with nullcontext() if request is None or given else request.sparing_own():
            yield is_due


T = TypeVar("T")

# About what Python needs for each number, text or container in a value.
_BYTES_A_PART = 32
# Enough for a second try, which spares a start that only shared a commit with a blocked one.
_SHARED_PATIENCE_S = 0.1


class StartRequest(NamedTuple):
    """One run to start. `what` names its input in an error."""

    input: Any
    id: str | None
    what: str


class PreparedStarts(NamedTuple):
    """Runs whose inputs and ids have been checked."""

    runtime: Runtime
    program: Program
    new: list[NewRun]

    @property
    def ids(self) -> list[str]:
        return [run.stream.removeprefix(RUN_PREFIX) for run in self.new]

    def start(self, session: object = None) -> list[str]:
        """All in one transaction, or none: the caller's own if there is a `session`. Gives their ids."""
        if current_attempt.current.get() is None:
            return self._start(session)
        with starting(self.runtime, self.program, self.new, in_session=session is not None) as is_due:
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
        started = self._start_by(
            ExternalTransaction(runtime.engine, session, graph, runtime.actor).commit, session
        )
        roots = [graph.nodes[name] for name in graph.roots]
        caller_session.after_commit(
            session, runtime.announce, {node.actions[node.first].lane for node in roots}
        )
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


def start_together(batch: Sequence[PreparedStarts]) -> list[str]:
    """Runs of any sagas: all in one transaction, or none."""

    def job(transaction: Transaction) -> None:
        for number, (runtime, program, new) in enumerate(batch, 1):
            runs.start(transaction, program.graph, new, runtime.actor)
            if number % runs.CHUNK == 0:
                transaction.unload()

    if batch:
        batch[0].runtime.engine.commit(job)
    return [run_id for each in batch for run_id in each.ids]


def entries(inputs: Iterable[Any], ids: Iterable[str] | None) -> list[StartRequest]:
    for name, given in (("inputs", inputs), ("ids", () if ids is None else ids)):
        if isinstance(given, str | bytes | Mapping) or not isinstance(given, Iterable):
            raise InvalidInput(
                f"{name} must be a list with one item for each run, not {type(given).__name__}."
            )
    values = list(within_limits(inputs, "inputs"))
    names: Sequence[str | None] = [None] * len(values) if ids is None else list(within_limits(ids, "ids"))
    if len(names) != len(values):
        raise InvalidInput(f"There are {len(values):,} inputs but {len(names):,} ids.")
    return [StartRequest(value, names[index], f"inputs[{index}]") for index, value in enumerate(values)]


def within_limits(rows: Iterable[T], what: str) -> Iterator[T]:
    """Yields what is to be started together, and refuses it as soon as it is too much. It may have no end."""
    measure, size = Measure(MAX_STARTS_BYTES, _BYTES_A_PART), 0
    for row in bounded(rows, what, MAX_STARTS):
        try:
            size += measure.of(row)
        except Endless:
            raise codec_errors.too_deep(f"One of the {what}") from None
        if size > MAX_STARTS_BYTES:
            raise LimitExceeded(
                f"The {what} take more than {MAX_STARTS_BYTES:,} bytes together, which is the limit. "
                "Start them in smaller batches."
            )
        yield row


def prepare(
    runtime: Runtime,
    program: Program,
    wanted: Sequence[StartRequest],
    labels: Mapping[str, str] | None = None,
    delay: Duration | None = None,
    priority: int = 0,
) -> PreparedStarts:
    saga, codec = program.graph.plan.saga, program.input
    checked_labels = check_labels(labels)
    priority = check_int(priority, "priority", -MAX_PRIORITY, MAX_PRIORITY)
    delay_s = 0.0 if delay is None else seconds(delay, "delay")
    # In a step, a run's id is settled later.
    new, moment_us, spans = [], now_us(), None if current_attempt.current.get() else tracing.spans()
    random = os.urandom(24 * len(wanted))
    options = {"labels": checked_labels, "priority": priority, "delay": delay_s}
    for index, (value, given_id, what) in enumerate(wanted):
        stored = _stored_input(runtime, codec, StartRequest(value, given_id, what))
        entropy = random[index * 24 : index * 24 + 24].hex()
        # In order of time, so that a new run's rows go at the end of each index however large it is.
        run_id = (
            f"{moment_us + index:013x}{entropy[32:43]}"
            if given_id is None
            else check_name(given_id, "The id")
        )
        command = StartRun(saga, entropy[:32], stored, checked_labels, priority, delay_s, options=options)
        command.trace = spans.begin(saga, run_id) if spans else None
        new.append(NewRun(RUN_PREFIX + run_id, command, may_exist=given_id is not None))
    return PreparedStarts(runtime, program, new)


def _stored_input(runtime: Runtime, codec: Codec, entry: StartRequest) -> Any:
    """A validator may refuse the input of a repeated start by now, as when a date has passed."""
    try:
        return codec.store(entry.input, entry.what, runtime.max_value_bytes)
    except InvalidInput as error:
        if current_attempt.current.get() is not None:
            return RejectedInput(entry.input, error)
        if entry.id is not None and codec.annotation is not Any:
            streams = [RUN_PREFIX + check_name(entry.id, "The id")]
            for status in runtime.read(lambda connection, plans: of_streams(connection, plans, streams)):
                if codec.repeats(entry.input, status._stored()):
                    return status._stored()
        raise


def with_any_delay(prepared: PreparedStarts) -> PreparedStarts:
    """For `run`, which takes no delay, and may work on a run that was started with one."""
    for run in prepared.new:
        run.command.options = {name: each for name, each in run.command.options.items() if name != "delay"}
    return prepared


def route(
    prepared: PreparedStarts, step: StepPlan, retry: Retry | None, key: object, assign: str | None
) -> None:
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


def again(runtime: Runtime, run_id: str, new_id: str | None = None, *, once: bool = False) -> PreparedStarts:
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
    entry = StartRequest(program.input.decode(first.input, what), new_id, what)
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
