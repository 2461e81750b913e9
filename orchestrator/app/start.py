"""This module starts runs: singly, in batches, from inside a step, as reruns, and on a schedule.

`prepare` checks all of the caller's arguments before `PreparedStarts.start` writes anything.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar, get_args

from orchestrator import current_attempt
from orchestrator.app.runtime import Runtime
from orchestrator.async_wrappers import off_event_loop
from orchestrator.clock import now_us
from orchestrator.coordination.entities import writes as entity_writes
from orchestrator.current_attempt import CallArguments, NestedRequest
from orchestrator.durations import Duration, seconds
from orchestrator.engine import queues
from orchestrator.engine.external_transaction import ExternalTransaction
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict, DefinitionError, InvalidInput, LimitExceeded, short_repr
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.plan import OnFailure, StepPlan
from orchestrator.events.types import RunStarted, ScheduleSet, Source
from orchestrator.limits import (
    MAX_PRIORITY,
    MAX_SCHEDULE_CHARS,
    MAX_STARTS,
    MAX_STARTS_BYTES,
    bounded,
    check_budget,
    check_choice,
    check_int,
    check_key_or_affinity,
    check_labels,
    check_name,
    check_names,
)
from orchestrator.observability import tracing
from orchestrator.queries.run_search import no_such_run
from orchestrator.queries.runs import already_rerun, brief_statuses
from orchestrator.queries.saga_plans import Plans
from orchestrator.rules import cron
from orchestrator.rules.graph import Graph
from orchestrator.rules.lanes import shorten
from orchestrator.rules.run import StartRun
from orchestrator.rules.seeds_and_hashes import derive, digest
from orchestrator.saga import codec_errors
from orchestrator.saga.codec import Codec
from orchestrator.saga.compiler import Program, standalone_task, without_code
from orchestrator.saga.debounce import Debounce
from orchestrator.saga.retry import Retry
from orchestrator.saga.saga import Saga
from orchestrator.scheduling import debouncing, schedules
from orchestrator.store import log, orm_session
from orchestrator.store.connection import Connection
from orchestrator.store.database import Busy
from orchestrator.value_size import SizeEstimator, TooDeep

T = TypeVar("T")

# A batch of up to this many new runs stays in the process's cache, so its workers need not read the runs
# back. On PostgreSQL, a larger batch gets a transaction of its own.
_MAX_CACHED_STARTS = 2_048
# How many runs of a larger batch are in memory at once. With more, Python's garbage collector would come to
# treat them as long-lived, and spend much time on them.
_CHUNK = 256
# Python needs about this much memory for each number, string or container in a value.
_BYTES_PER_ELEMENT = 32
# How long a start in the group commit waits for a lock. That is enough for a second try, which rescues a
# start that only shared its commit with a blocked start.
_GROUP_COMMIT_WAIT_S = 0.1


class StartRequest(NamedTuple):
    """A `StartRequest` has the unchecked input and id for a new run.

    `description` names the input in error messages.
    """

    input: Any
    id: str | None
    description: str


@dataclass(slots=True)
class PendingRun:
    """A `PendingRun` is a checked run that has yet to be stored.

    `may_exist` is false while the run's id is new and random, which saves looking the id up. It becomes true
    once a transaction has tried to store the run.
    """

    stream: str
    command: StartRun
    may_exist: bool
    # For a debounced start: the stream of the earlier run that has taken this one's input instead.
    joined: str | None = None


class _RejectedInput(NamedTuple):
    """A `_RejectedInput` stands for an invalid input with which a step has tried to start a run.

    The error is not raised yet. The step may have started that run in an earlier execution, when the same
    input was still valid, and repeating that start must succeed.
    """

    input: Any
    error: InvalidInput


class PreparedStarts(NamedTuple):
    """`PreparedStarts` holds runs of one saga whose inputs and ids have been checked, ready to be stored."""

    runtime: Runtime
    program: Program
    new: list[PendingRun]
    debounce: Debounce | None = None

    @property
    def ids(self) -> list[str]:
        return [(run.joined or run.stream).removeprefix(RUN_PREFIX) for run in self.new]

    def start(self, session: object = None) -> list[str]:
        """Stores the runs in one transaction, which is `session` if given, and returns their ids."""
        if (attempt := current_attempt.current.get()) is None:
            return self._commit(session)
        with _once_per_step(self.runtime, self.program, self.new, in_session=session is not None) as is_due:
            if is_due:
                self._commit(session)
        return self.ids if self.debounce is None else attempt._remembered("debounced start", lambda: self.ids)

    def _commit(self, session: object) -> list[str]:
        runtime, graph = self.runtime, self.program.graph
        # In the group commit, a long batch would keep this process's workers from renewing their leases.
        if session is None and not (len(self.new) > _MAX_CACHED_STARTS and runtime.database.has_many_writers):
            # A start that waits for another start of the same id would hold them up too, so after a short
            # wait it gets its own transaction.
            with suppress(Busy):
                return self._commit_with(
                    partial(runtime.engine.commit, lock_wait_s=_GROUP_COMMIT_WAIT_S), None
                )
        commit = ExternalTransaction(runtime.engine, session, graph, runtime.actor).commit
        started = off_event_loop(partial(self._commit_with, commit, session))
        roots = [graph.nodes[name] for name in graph.roots]
        orm_session.after_commit(
            session, runtime.wake_workers, {node.actions[node.first_role].lane for node in roots}
        )
        return started

    def _commit_with(
        self, commit: Callable[[Callable[[Transaction], Any]], Any], session: object
    ) -> list[str]:
        # A caller's own transaction does not lock a queue to check its depth, because that lock would block
        # all other starts for as long as the transaction lasted.
        job = partial(self._execute, lock_queues=session is None)
        try:
            commit(job)
        except Conflict:
            if self.program.input.annotation is Any or not commit(self._adopt_equal_inputs):
                raise
            commit(job)
        return self.ids

    def _execute(self, transaction: Transaction, *, lock_queues: bool = True) -> None:
        graph, actor = self.program.graph, self.runtime.actor
        if self.debounce is not None:
            run = self.new[0]
            # Only a start inside a step has an id, and may be a repeat.
            start_id = run.stream.removeprefix(RUN_PREFIX) if run.may_exist else None
            run.joined = debouncing.join_burst(
                transaction, graph, self.debounce, run.command, start_id, actor
            )
            if run.joined is not None:
                return
        size = _CHUNK if len(self.new) > _MAX_CACHED_STARTS else _MAX_CACHED_STARTS
        for offset in range(0, len(self.new), size):
            if offset:
                transaction.unload()
            chunk = self.new[offset : offset + size]
            # Starting a run that exists changes nothing, so it needs no lock.
            if may_exist := [run.stream for run in chunk if run.may_exist]:
                transaction.runs.load_unless_new(may_exist)
                if any(map(transaction.peek, may_exist)):
                    transaction.connection.make_reads_durable()
            if transaction.queues.settings.any_max_depth and (
                absent := {run.stream for run in chunk if not transaction.peek(run.stream)}
            ):
                queues.check_depth(transaction, graph, len(absent), lock=lock_queues)
            for run in chunk:
                run.may_exist = True
                if run.command.source is None:
                    transaction.execute(
                        transaction.get_or_create(run.stream, graph, actor), run.command, actor
                    )
                else:
                    entity_writes.start_call(
                        transaction, run.stream.removeprefix(RUN_PREFIX), graph, run.command, actor
                    )
        if self.debounce is not None:
            debouncing.begin_burst(transaction, graph, self.debounce, self.ids[0], actor)

    def _adopt_equal_inputs(self, transaction: Transaction) -> bool:
        """Keeps a repeated start from conflicting just because its input was serialized differently.

        If a run already exists with an equal input, the start takes over that run's stored JSON. Equal inputs
        can differ as JSON in a set's order, or in a field that has since gained a default. Returns whether
        any input was replaced.
        """
        codec, commands, adopted = self.program.input, {run.stream: run.command for run in self.new}, False
        for stream, stored in _first_inputs(transaction.connection, list(commands)).items():
            if codec.is_same_input(commands[stream].input, stored):
                commands[stream].input, adopted = stored, True
        return adopted


def prepare(
    runtime: Runtime,
    program: Program,
    requests: Sequence[StartRequest],
    labels: object = None,
    delay: Duration | None = None,
    priority: int = 0,
    budget: object = None,
) -> PreparedStarts:
    """Checks and encodes the arguments for new runs of one saga, and gives each run an id."""
    saga, codec = program.graph.plan.saga, program.input
    checked_labels = check_labels(labels)
    priority = check_int(priority, "priority", -MAX_PRIORITY, MAX_PRIORITY)
    delay_s = 0.0 if delay is None else seconds(delay, "delay")
    # Inside a step, a run's id is replaced later, so its trace cannot begin yet.
    new, moment_us, spans = [], now_us(), None if current_attempt.current.get() else tracing.spans()
    random = os.urandom(24 * len(requests))
    options: dict[str, Any] = {"labels": checked_labels, "priority": priority, "delay": delay_s}
    if limits := check_budget(budget):
        options["budget"] = limits
    for index, request in enumerate(requests):
        stored = _encode_input(runtime, codec, request)
        entropy = random[index * 24 : index * 24 + 24].hex()
        # Generated ids sort by time, so that a new run's rows go at the end of each index, however large.
        run_id = (
            f"{moment_us + index:013x}{entropy[32:43]}"
            if request.id is None
            else check_name(request.id, "The id")
        )
        command = StartRun(saga, entropy[:32], stored, checked_labels, priority, delay_s, options=options)
        command.trace, command.budget = spans.begin(saga, run_id) if spans else None, limits
        new.append(PendingRun(RUN_PREFIX + run_id, command, may_exist=request.id is not None))
    return PreparedStarts(runtime, program, new)


def prepare_debounced(prepared: PreparedStarts, debounce: object) -> PreparedStarts:
    """Makes a prepared start join the burst of starts that `debounce` describes."""
    if not isinstance(debounce, Debounce):
        raise InvalidInput(f"debounce must be a Debounce(key, period), not {short_repr(debounce)}.")
    [run] = prepared.new
    if run.may_exist or run.command.delay:
        raise InvalidInput("A debounced start takes no id and no delay, since the burst decides both.")
    run.command.delay = debouncing.delay_s(debounce, 0)
    return with_any_delay(prepared)._replace(debounce=debounce)


def _encode_input(runtime: Runtime, codec: Codec, request: StartRequest) -> Any:
    """Validates a new run's input, and returns it as JSON.

    An input that has become invalid, for example because a date in it has passed, is still accepted if the
    call only repeats the start of an existing run.
    """
    try:
        return codec.store(request.input, request.description, runtime.max_value_bytes)
    except InvalidInput as error:
        if current_attempt.current.get() is not None:
            return _RejectedInput(request.input, error)
        if request.id is not None and codec.annotation is not Any:
            streams = [RUN_PREFIX + check_name(request.id, "The id")]
            for stored in runtime.read(lambda connection, _: _first_inputs(connection, streams)).values():
                if codec.is_same_input(request.input, stored):
                    return stored
        raise


def _first_inputs(connection: Connection, streams: list[str]) -> dict[str, Any]:
    """Returns the inputs with which those of the runs that exist were started, by stream and in that order.

    A run's status has its current input instead, which `continue_as_new` or a debounce may have replaced.
    """
    inputs, existing = {}, brief_statuses(connection, streams)
    for stream in filter(existing.__contains__, streams):
        for record in log.of_stream(connection, stream, limit=1):
            if isinstance(event := decode(record), RunStarted):
                inputs[stream] = event.input
    return inputs


def prepare_to_run(
    runtime: Runtime, saga: Saga | str, input: Any, run_id: str | None, budget: object = None
) -> PreparedStarts:
    """Prepares the start of a run that `Orchestrator.run` will execute in this process.

    The id may be that of an existing run, even if that run was started with a delay.
    """
    request = StartRequest(input, run_id, "The input")
    return with_any_delay(prepare(runtime, runtime.registry.find(saga), [request], budget=budget))


def with_any_delay(prepared: PreparedStarts) -> PreparedStarts:
    """Leaves the start delay out of the options that must match if a run with the same id already exists."""
    for run in prepared.new:
        run.command.options = {name: each for name, each in run.command.options.items() if name != "delay"}
    return prepared


# Batches


def batch_requests(inputs: Iterable[Any], ids: Iterable[str] | None) -> list[StartRequest]:
    """Pairs the inputs of `start_many` with their ids, and checks the size of the batch."""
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
    """Yields the rows of a batch, and raises as soon as their number or total size exceeds its limit.

    The rows are checked as they come, because `rows` may be endless.
    """
    measure, size = SizeEstimator(MAX_STARTS_BYTES, _BYTES_PER_ELEMENT), 0
    for row in bounded(rows, what, MAX_STARTS):
        try:
            size += measure.of(row)
        except TooDeep:
            raise codec_errors.too_deep(f"One of the {what}") from None
        if size > MAX_STARTS_BYTES:
            raise LimitExceeded(
                f"The {what} take more than {MAX_STARTS_BYTES:,} bytes together, which is the limit. "
                "Start them in smaller batches."
            )
        yield row


def start_together(batch: Sequence[PreparedStarts]) -> list[str]:
    """Stores prepared runs of any sagas in one transaction, and returns their ids."""

    def job(transaction: Transaction) -> None:
        for number, prepared in enumerate(batch, 1):
            prepared._execute(transaction)
            if number % _CHUNK == 0:
                transaction.unload()

    if batch:
        batch[0].runtime.engine.commit(job)
    return [run_id for prepared in batch for run_id in prepared.ids]


# Starts from inside a step


@contextmanager
def _once_per_step(
    runtime: Runtime, program: Program, new: list[PendingRun], *, in_session: bool
) -> Iterator[bool]:
    """Lets a step start runs only once, however often the step's function is executed.

    Yields whether the runs have yet to be stored. A run without an id gets one that derives from the step's
    task, so that every execution chooses the same id.
    """
    saga, codec = program.graph.plan.saga, program.input
    given_ids = [run.stream.removeprefix(RUN_PREFIX) for run in new if run.may_exist]

    def stored_inputs() -> dict[str, Any]:
        streams = [run.stream for run in new]
        return runtime.read(lambda connection, _: _first_inputs(connection, streams))

    def replace_rejected_inputs() -> None:
        rejected = [run for run in new if isinstance(run.command.input, _RejectedInput)]
        earlier = stored_inputs() if rejected else {}
        for run in rejected:
            if run.stream not in earlier or not codec.is_same_input(
                run.command.input.input, earlier[run.stream]
            ):
                raise run.command.input.error
            run.command.input = earlier[run.stream]

    def has_same_inputs(earlier: list[Any]) -> bool:
        inputs = [run.command.input for run in new]
        return not earlier or (len(earlier) == len(inputs) and all(map(codec.is_same_input, inputs, earlier)))

    def assign_ids(request: NestedRequest) -> CallArguments:
        for index, run in enumerate(new):
            if not run.may_exist:
                run_id = f"{request.at_us:013x}{digest(request.token, index)[:19]}"
                run.stream, run.may_exist = RUN_PREFIX + run_id, True
        replace_rejected_inputs()
        return CallArguments(
            [run.command.input for run in new], lambda: [*stored_inputs().values()], has_same_inputs
        )

    source = new[0].command.source if new else None
    stem = (
        f"start {shorten(saga)}"
        + (f" of {shorten(source.key or '')}" if source else "")
        + (f" as {shorten(' '.join(given_ids))}" if given_ids else "")
    )
    inputs = [
        repr(each.input) if isinstance(each := run.command.input, _RejectedInput) else each for run in new
    ]
    with current_attempt.nested_request(stem, inputs, assign_ids, in_session=in_session) as request:
        replace_rejected_inputs()
        is_due = request is None or not request.is_done
        if is_due and (spans := tracing.spans()):
            for run in new:
                run.command.trace = spans.begin(saga, run.stream.removeprefix(RUN_PREFIX))
        with nullcontext() if request is None or given_ids else request.ignore_own_conflict():
            yield is_due


# Standalone tasks


def task_program(
    name: str,
    queue: str,
    retry: Retry | None,
    on_failure: OnFailure,
    requires: Iterable[str],
    pin: str | None,
) -> Program:
    """Checks the settings of a task from `enqueue`, and returns a saga with that task as its only step."""
    name, queue = check_name(name, "The task's name"), check_name(queue, "The queue's name")
    on_failure = check_choice(
        on_failure, "on_failure of a standalone task", get_args(OnFailure), DefinitionError
    )
    tags = tuple(check_names(requires, "A tag in requires"))
    return standalone_task(
        name, queue, retry, on_failure, tags, None if pin is None else check_name(pin, "pin")
    )


def set_task_options(
    prepared: PreparedStarts, step: StepPlan, retry: Retry | None, key: object, assign: str | None
) -> None:
    """Adds the options of a task from `enqueue` to the command that starts the task's one-step run.

    `key` groups the task with others for its queue's fairness and limits, and `assign` is its preferred
    worker. The options are also recorded, so that a later call with the same id must match them. `step` is
    the task as the caller described it, before any policy file overrode its settings.
    """
    if assign is not None and step.do.pin is not None:
        raise InvalidInput("Give assign or pin, not both: a pinned task is for that worker alone.")
    command = prepared.new[0].command
    command.key = check_key_or_affinity(key, "The key")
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


# Reruns


def prepare_rerun(
    runtime: Runtime, run_id: str, new_id: str | None = None, *, once: bool = False
) -> PreparedStarts:
    """Prepares a new run with an existing run's input and options. The new run never has a parent.

    With `once`, the new id derives from the existing run, so that concurrent callers start only one new run.
    """

    def read(connection: Connection, plans: Plans) -> tuple[RunStarted, Graph]:
        for record in log.of_stream(connection, RUN_PREFIX + run_id, limit=1):
            if isinstance(event := decode(record, whole=True), RunStarted):
                return event, plans.executable_graph(connection, event.plan)
        raise no_such_run(RUN_PREFIX + run_id)

    original, graph = runtime.read(read)
    if new_id == run_id:
        raise InvalidInput(f"A rerun of {run_id!r} needs an id of its own.")
    if once:
        new_id = derive(original.seed, "rerun")[:12].hex()
    program = runtime.registry.latest(original.saga) or runtime.registry.with_policies(without_code(graph))
    description = f"The input of run {run_id!r}"
    request = StartRequest(program.input.decode(original.input, description), new_id, description)
    prepared = prepare(runtime, program, [request], original.labels, budget=original.budget)
    command = prepared.new[0].command
    command.priority, command.rerun_of = original.priority, run_id
    command.key, command.assign = original.key, original.assign
    if original.source is not None and original.source.entity is not None:
        command.source = Source(
            entity=original.source.entity, key=original.source.key, has_id=new_id is not None
        )
    command.options = {"labels": original.labels, "priority": original.priority, "key": original.key}
    return prepared


def prepare_reruns(runtime: Runtime, ids: Sequence[str]) -> dict[str, PreparedStarts]:
    """Prepares a new run with the same input as each of these runs. The result is keyed by the original ids.

    A run is left out if it has already been rerun, or is itself a rerun that is open or has completed.
    Repeating a bulk rerun therefore starts nothing more.
    """
    left_out = runtime.read(lambda connection, _: already_rerun(connection, ids))
    return {run_id: prepare_rerun(runtime, run_id, once=True) for run_id in ids if run_id not in left_out}


# Schedules


def schedule(runtime: Runtime, name: str, saga: Saga | str, input: Any, expression: str, zone: str) -> None:
    """Checks a schedule and records it. The id of each of its runs is its name followed by the run's time."""
    if len(check_name(name, "A schedule's name")) > MAX_SCHEDULE_CHARS:
        raise LimitExceeded(
            f"A schedule's name has {len(name)} characters; the limit is {MAX_SCHEDULE_CHARS}."
        )
    expression, zone = " ".join(check_name(expression, "cron").split()), check_name(zone, "timezone")
    # This raises if the expression or the time zone is invalid.
    cron.next_after(expression, zone, now_us())
    program = runtime.registry.find(saga)
    stored = program.input.store(input, "The input", runtime.max_value_bytes)
    event = ScheduleSet(saga=program.graph.plan.saga, input=stored, cron=expression, timezone=zone)
    plan_for = partial(_scheduled_plan, runtime)
    runtime.engine.commit(
        partial(
            schedules.put,
            name=name,
            wanted=event,
            graph=program.graph,
            plan_for=plan_for,
            actor=runtime.actor,
        )
    )


def _scheduled_plan(runtime: Runtime, saga: str, stored: Any) -> Graph | None:
    """Returns the graph of steps for a scheduled run, from the saga's latest version.

    Returns None if this application lacks the saga, or if the saga rejects the schedule's stored input.
    """
    if (program := runtime.registry.latest(saga)) is None:
        return None
    try:
        program.input.decode(stored, "The input")
    except InvalidInput:
        return None
    return program.graph
