"""This module gives the command line and the servers what they need beyond an application's public methods.

They call these functions instead of reaching into an application's private attributes.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, get_args

from orchestrator.app import escalations, start
from orchestrator.app.argument_checks import event_filter
from orchestrator.app.entities import runs_to_execute
from orchestrator.app.escalations import Escalation, ResolutionInput, Resolutions
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.run import Run
from orchestrator.app.start import StartRequest
from orchestrator.coordination.decisions import api
from orchestrator.coordination.decisions.api import Decision
from orchestrator.coordination.decisions.status import DecisionStatus
from orchestrator.coordination.facts import queries as fact_queries
from orchestrator.errors import Conflict, InvalidInput, NotFound, Refused, Unreachable, WaitTimeout
from orchestrator.events.decoding import EVENT_TYPES, decode
from orchestrator.events.envelope import RUN_PREFIX, Event
from orchestrator.events.types import Action, RunStarted
from orchestrator.history.log_reader import RunFollower
from orchestrator.history.replay import Frame
from orchestrator.history.search import EventSearch
from orchestrator.limits import check_expected_version, check_name
from orchestrator.maintenance.compact import Compaction
from orchestrator.observability import tracing
from orchestrator.observability.error_text import PROCESS
from orchestrator.queries import escalations as escalation_queries
from orchestrator.queries import queues, run_counts, runs
from orchestrator.queries.escalations import EscalationFilter
from orchestrator.queries.queues import QueueStatus
from orchestrator.queries.run_status import RunStatus, step_with_result
from orchestrator.rules.state import OPEN_STATUSES
from orchestrator.saga.codec import Codec
from orchestrator.saga.debounce import Debounce
from orchestrator.saga.fact import Fact
from orchestrator.store import archive, log, schema
from orchestrator.store import artifacts as store_artifacts
from orchestrator.store.database import OpenMode
from orchestrator.store.database_url import database_at
from orchestrator.store.sqlite.database import SqliteDatabase

RESOLUTION_ACTIONS = get_args(Action)
# `Decision.bid` takes offers as keyword arguments, so an offer cannot have the name of another argument.
RESERVED_OFFER_NAMES = frozenset({"cost", *api.RESERVED_OFFER_NAMES})
_EVENT_PAGE = 1_000
# PostgreSQL sends no notification for most events, so a follower of the log reads again after this long.
_FOLLOW_INTERVAL_S = 0.1
_MAX_ESCALATIONS_NAMED = 3


# The application and its database


def open_existing(url: str | None, archive: str | None = None, artifacts: str | None = None) -> Orchestrator:
    """Returns an `Orchestrator` that has no sagas, and that raises instead of creating a missing database."""
    return limit_access(Orchestrator(url, archive=archive, artifacts=artifacts), "upgrade")


def limit_access(app: Orchestrator, access: OpenMode) -> Orchestrator:
    """Sets whether an application may create or upgrade its tables, and returns the application."""
    app._runtime.database.access = access
    return app


def use_database(app: Orchestrator, url: str) -> Orchestrator:
    """Switches an `Orchestrator` to another database, and returns it.

    The object is changed and not copied, because the user's steps may hold a reference to it.
    """
    app.close()
    app._runtime.use(database_at(url, app._schema))
    return app


def use_policies(app: Orchestrator, path: str | None) -> None:
    """Loads a policy file, which overrides sagas' settings such as retries. Does nothing if `path` is None.

    The file replaces any policies that the application already had.
    """
    app._runtime.registry.load_policies(path)


def has_policies_for_starts(app: Orchestrator) -> bool:
    """Returns whether the policy file has settings that are fixed when a run starts, such as its timeout."""
    return app._runtime.registry.has_policies_for_starts


def on_behalf_of(app: Orchestrator, name: str) -> Orchestrator:
    """Returns a copy of an application that records `name` as the actor of everything that it writes."""
    acting = copy(app)
    acting._runtime = app._runtime.on_behalf_of(name)
    return acting


def default_actor(app: Orchestrator) -> str:
    """Returns the user name that the event log records as the author of this process's commands."""
    return app._runtime.actor


def max_value_bytes(app: Orchestrator) -> int:
    """Returns the application's size limit for an input, a signal's payload or a similar value."""
    return app._runtime.max_value_bytes


def database_name(app: Orchestrator) -> str:
    """Returns the database's name for messages. It contains no password."""
    return app._runtime.database.name


def sqlite_path(app: Orchestrator) -> str | None:
    """Returns the path of the application's SQLite file, or None on PostgreSQL."""
    database = app._runtime.database
    return database.name if isinstance(database, SqliteDatabase) else None


def migrate(app: Orchestrator) -> str | None:
    """Opens the database, which creates or upgrades its tables, and returns the schema's revision."""
    database = app._runtime.database
    return database.write(lambda connection: schema.revision_of(connection, database.name))


def compact(
    app: Orchestrator, age_s: float, failure_age_s: float | None, stop: threading.Event
) -> Compaction:
    """Archives the events of old runs as `app.compact` does, but ends early once `stop` is set."""
    return app._runtime.compact(age_s, failure_age_s, stop)


# Traces and errors


def export_traces() -> None:
    """Starts exporting traces, if OpenTelemetry's environment variables ask for that."""
    tracing.export_as_configured()


def redacted_message(error: BaseException) -> str:
    """Returns an error's message, with secrets removed."""
    return PROCESS.message(error)


def redacted_traceback(error: BaseException) -> str:
    """Returns an error's traceback, with secrets removed."""
    return PROCESS.traceback(error, error.__traceback__)


# Runs


class PreparedReruns(NamedTuple):
    """`PreparedReruns` is a batch of reruns that have been validated but not yet started.

    `originals` are the ids of the runs to repeat. `start` starts all or none, and returns the new ids.
    """

    originals: list[str]
    start: Callable[[], list[str]]


def input_codec(app: Orchestrator, saga: str) -> Codec:
    """Returns the encoder and validator for a saga's input. Raises if the application lacks the saga."""
    return app._runtime.registry.find(saga).input


def start_runs(
    app: Orchestrator,
    saga: str,
    requests: Sequence[StartRequest],
    labels: Mapping[str, str],
    delay_s: float | None = None,
    *,
    ignore_delay: bool = False,
    debounce: Debounce | None = None,
    budget: Mapping[str, Any] | None = None,
) -> list[str]:
    """Starts a run for each request, all in one transaction, and returns the runs' ids.

    Repeating an existing run's id normally raises `Conflict` if any option differs. With `ignore_delay`, the
    start delay is left out of that comparison. `debounce` goes with a single request.
    """
    program = app._runtime.registry.find(saga)
    prepared = start.prepare(app._runtime, program, requests, labels, delay_s, budget=budget)
    if debounce is not None:
        prepared = start.prepare_debounced(prepared, debounce)
    return (start.with_any_delay(prepared) if ignore_delay else prepared).start()


def prepare_rerun(app: Orchestrator, run_id: str, new_id: str | None) -> PreparedReruns:
    """Prepares a new run with the same input as an existing run, even if that run has been rerun before."""
    return PreparedReruns([run_id], start.prepare_rerun(app._runtime, run_id, new_id).start)


def prepare_bulk_rerun(app: Orchestrator, run_ids: Sequence[str]) -> PreparedReruns:
    """Prepares a new run with the same input as each of these runs, in a way that is safe to repeat.

    It skips a run that has been rerun before, or that is itself a rerun which is unfinished or has completed.
    """
    prepared = start.prepare_reruns(app._runtime, run_ids)
    return PreparedReruns(list(prepared), partial(start.start_together, list(prepared.values())))


def check_version(run: Run, expected: int | None) -> None:
    """Raises `Conflict` unless a run is at the expected version.

    Most commands compare versions when they append to the run's stream. A rerun appends nothing to the
    original run's stream, so it needs this separate check.
    """
    if check_expected_version(expected) is not None and (status := run.status()).version != expected:
        raise Conflict(
            f"Run {run.id!r} is at version {status.version}, not {expected}. Read it again first.", status
        )


def count_runs(app: Orchestrator) -> Counter[str]:
    """Returns the number of runs with each status."""
    return app._runtime.database.read(run_counts.counts)


def run_statuses(app: Orchestrator, ids: Sequence[str]) -> list[RunStatus]:
    """Returns the statuses of many runs, in the order of `ids`."""
    streams = [RUN_PREFIX + run_id for run_id in ids]
    found = app._runtime.read(lambda connection, plans: runs.of_streams(connection, plans, streams))
    by_id = {status.id: status for status in found}
    return [by_id[run_id] for run_id in ids]


def ended_runs(app: Orchestrator, ids: Sequence[str]) -> dict[str, str]:
    """Returns the final status of each run in `ids` that has ended, by the run's id."""
    streams = [RUN_PREFIX + run_id for run_id in ids]
    found = app._runtime.read(lambda connection, _: runs.brief_statuses(connection, streams))
    return {
        stream.removeprefix(RUN_PREFIX): run.status
        for stream, run in found.items()
        if run.status not in OPEN_STATUSES
    }


def entity_of(run: Run) -> tuple[str, str] | None:
    """Returns the name and key of the entity whose handler a run executes, or None for any other run."""
    [first] = run._runtime.read(lambda connection, _: log.of_stream(connection, RUN_PREFIX + run.id, limit=1))
    source = started.source if isinstance(started := decode(first), RunStarted) else None
    return (source.entity, source.key or "") if source and source.entity else None


def runs_after(app: Orchestrator, run_id: str) -> Iterator[str]:
    """Yields the runs that must be executed next, in order, for a run that waits for entities to go on."""
    return runs_to_execute(app._runtime, run_id)


def result_as_json(run: Run, of: str | None, timeout_s: float | None) -> Any:
    """Waits for a run's result, or that of the step `of`, as `Run.result` does. Returns it as plain JSON."""
    try:
        run.result(timeout_s, of=of)
    except TimeoutError as error:
        raise WaitTimeout(str(error)) from None
    return run._runtime.load_result(step_with_result(run.status(), of)[1].result)


def published_values(app: Orchestrator, run_id: str) -> dict[str, Any]:
    """Returns the latest value that a run has published under each name, as plain JSON."""
    stream = RUN_PREFIX + app.get(run_id).id
    return app._runtime.read(lambda connection, _: runs.all_published(connection, stream))


# Queues and facts


def queue_status(app: Orchestrator, name: str) -> QueueStatus:
    return app._runtime.read(lambda connection, _: queues.status(connection, name))


def facts_as_json(app: Orchestrator, written: Iterable[Fact]) -> list[Fact]:
    """Reads these shared facts (versioned values) again at the same versions, as plain JSON.

    The values are not decoded, even if the application has declared a type for them.
    """
    versions = {each.key: each.version for each in written}
    return list(
        app._runtime.read(lambda connection, _: fact_queries.at_versions(connection, versions)).values()
    )


# Escalations


def find_escalations(app: Orchestrator, filters: EscalationFilter, id: str | None) -> list[Escalation]:
    """Returns a page of the problems that are waiting for an operator.

    `id` limits the page to one such escalation or, if it is a run's id, to the escalations of that run.
    """
    if id is not None:
        stream, version = _locate_escalation(app, id)
        filters = replace(filters, stream=stream, version=version)
    return escalations.list_open(app._runtime, filters)


def escalation_ids(app: Orchestrator, filters: EscalationFilter) -> list[str]:
    """Returns only the ids of the matching problems that are waiting for an operator."""
    found = app._runtime.read(lambda connection, _: escalation_queries.search(connection, filters))
    return [escalation_queries.format_id(each) for each in found]


def escalation_id(app: Orchestrator, id: str) -> str:
    """Returns `id` if it is an escalation's id. For a run's id, returns that of its only open escalation."""
    stream, version = _locate_escalation(app, id)
    if version is not None:
        return id
    ids = escalation_ids(app, EscalationFilter(stream=stream, limit=_MAX_ESCALATIONS_NAMED))
    if not ids:
        raise Refused(f"Run {id!r} has no open escalation.")
    if len(ids) > 1:
        raise InvalidInput(f"Run {id!r} has several open escalations. Name one, such as {' or '.join(ids)}.")
    return ids[0]


def is_of_run(escalation_id: str) -> bool:
    """Returns whether an escalation comes from a run, as opposed to a vote, consensus or auction."""
    stream, _ = escalation_queries.parse_id(escalation_id)
    return stream.startswith(RUN_PREFIX)


def resolve_one(
    app: Orchestrator, escalation_id: str, resolution: ResolutionInput
) -> RunStatus | DecisionStatus:
    """Resolves an escalation, and returns the new status of the run, vote, consensus or auction behind it."""
    escalations.resolve_one(app._runtime, escalation_id, resolution)
    stream, _ = escalation_queries.parse_id(escalation_id)
    return _run_or_decision(app, stream).status()


def resolve_many(
    app: Orchestrator, ids: Sequence[str], resolution: ResolutionInput, rate: str | None, *, dry_run: bool
) -> Resolutions:
    """Applies an operator's action to many escalations, and returns which were resolved or refused.

    Unlike `app.resolve_many`, this accepts a result with which to complete the escalated tasks.
    """
    return escalations.resolve_many(app._runtime, ids, resolution, rate, dry_run=dry_run)


def _locate_escalation(app: Orchestrator, id: str) -> tuple[str, int | None]:
    """Returns the stream and version that an escalation's id names, or the stream and None for a run's id.

    An escalation's id ends in `@` and a version. A run's id may look the same, so the database is consulted.
    """
    try:
        stream, version = escalation_queries.parse_id(id)
        _run_or_decision(app, stream)
    except NotFound:
        return RUN_PREFIX + app.get(check_name(id, "The id")).id, None
    return stream, version


def _run_or_decision(app: Orchestrator, stream: str) -> Run | Decision:
    kind, _, name = stream.partition(":")
    return app.get(name) if kind == "run" else app.decisions.get(name)


# Events


def iter_events(
    app: Orchestrator,
    run_id: str | None,
    *,
    after: int,
    types: Sequence[str] | None,
    worker: str | None,
    step: str | None,
    since: datetime | float | None,
    until: datetime | float | None,
    labels: Mapping[str, str],
    archived: bool,
    follow: bool,
) -> Iterator[Event]:
    """Iterates over the matching events after position `after`, in one run or else in the whole log.

    The filters are those of `app.events`. With `follow`, the iterator waits for new events and never ends.
    """
    log_reader = app._runtime.log_reader
    filters = event_filter(log_reader.database, types, worker, step, since, until, labels)
    if run_id is None:
        read_new = EventSearch(log_reader, filters, after, _EVENT_PAGE, archived=archived).__iter__
    else:
        follower = RunFollower(log_reader, RUN_PREFIX + app.get(run_id).id, 0)

        def read_new() -> Iterator[Event]:
            return filters.events(record for record in follower.page() if record.position > after)

    return _follow(read_new) if follow else read_new()


def iter_frames(run: Run, after: int | datetime | None, until: int | datetime | None) -> Iterator[Frame]:
    """Iterates over a run's events, each with what it changed, without holding them all in memory."""
    return run._frames(after, until)


def event_types() -> Collection[str]:
    """Returns the names of the engine's own event types."""
    return EVENT_TYPES.keys()


def last_archived_position(app: Orchestrator) -> int:
    """Returns the log position of the newest event that has been moved to the archive, or 0 if none has."""
    return app._runtime.database.read(archive.watermark).position


def artifact_reference(hash: str) -> Any:
    """Returns the reference with which `app.artifact` loads the large result stored under this hash."""
    if not store_artifacts.is_hash(hash):
        raise InvalidInput(f"{hash!r} is not an artifact's hash, which has 64 hexadecimal digits.")
    return store_artifacts.reference(hash, 0)


def _follow(read_new: Callable[[], Iterator[Event]]) -> Iterator[Event]:
    """Yields events from `read_new` for ever, and keeps trying while the database is unreachable."""
    while True:
        with suppress(Unreachable):
            yield from read_new()
        # PostgreSQL sends no notification for most events, so there is nothing to listen for.
        time.sleep(_FOLLOW_INTERVAL_S)
