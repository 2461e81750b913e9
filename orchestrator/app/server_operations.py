"""This module has the operations that the HTTP API, the console and MCP need beyond the public methods.

None of them checks permissions. `app.authorization` does that.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from datetime import datetime
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

from orchestrator.app import escalations
from orchestrator.app.escalations import Escalation, ResolutionInput
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.run import SIGNIFICANT_EVENTS, Run
from orchestrator.coordination.decisions import queries as decision_queries
from orchestrator.coordination.decisions.api import Decision, close_overdue
from orchestrator.coordination.markers.queries import Marker, with_via
from orchestrator.durations import to_us
from orchestrator.engine.projector import status_of_state, task_row
from orchestrator.errors import NotFound
from orchestrator.events.envelope import RUN_PREFIX, Event, Record
from orchestrator.events.plan import Plan
from orchestrator.history.explain import Explanation, RunAnalysis
from orchestrator.history.replay import Frame, Point
from orchestrator.history.time_breakdown import TaskInterval
from orchestrator.limits import check_name
from orchestrator.queries import delegated_claims, runs
from orchestrator.queries.escalations import EscalationFilter, parse_id
from orchestrator.queries.projection_rows import TaskFields
from orchestrator.queries.run_status import RunStatus, StepPhase, item_phases
from orchestrator.rules.state import OPEN_STATUSES, RunState
from orchestrator.saga import codec_metadata
from orchestrator.store import artifacts as store_artifacts
from orchestrator.store import log
from orchestrator.store.content_store import FolderUnavailable, MissingFile

# The progress that tasks report is not in the events. It is read for a run with at most this many tasks.
_MAX_TASKS_WITH_PROGRESS = 2_000


class RunAtVersion(NamedTuple):
    """A `RunAtVersion` holds everything that is known about a run as of one of its events."""

    state: RunState
    status: RunStatus
    explanation: Explanation
    attempts: list[TaskInterval]
    # For each step that has items, this has the status of every item that has a task, in order.
    item_statuses: dict[str, list[StepPhase]]
    # These are all the run's events, including those after the chosen version.
    records: list[Record]
    # This is the time of the chosen event, or the present time if that event is the latest.
    now_us: int


def run_at_version(app: Orchestrator, run_id: str, version: int | None) -> RunAtVersion:
    """Replays a run's events once, up to `version` or else to the latest."""
    stream = RUN_PREFIX + run_id
    log_reader = app._runtime.log_reader
    replay = RunAnalysis(log_reader, stream, Point(version))
    state, records, explanation = replay.state, replay.history, replay.explanation()
    status = status_of_state(state)
    if state.version == len(records) and state.open and len(state.tasks) <= _MAX_TASKS_WITH_PROGRESS:
        stored = log_reader.database.read(
            lambda connection: runs.status(connection, log_reader.plans, stream)
        )
        status = stored if stored.version == state.version else status
    delegated_claims.fill_via(status, delegated_claims.fences_by_step(state), records[: state.version])
    items = defaultdict[str, list[TaskFields]](list)
    for task in state.tasks.values():
        if task.index is not None:
            items[task.node.name].append(TaskFields._make(task_row("", 0, state, task)))
    return RunAtVersion(
        state=state,
        status=status,
        explanation=explanation,
        attempts=replay.timeline.attempts(replay.now_us),
        item_statuses={step: item_phases(tasks) for step, tasks in items.items()},
        records=records,
        now_us=replay.now_us,
    )


def run_status(app: Orchestrator, run_id: str) -> RunStatus:
    """Returns a run's status with one read, where `app.get(run_id).status()` makes two."""
    return Run(app._runtime, check_name(run_id, "The id")).status()


def run_status_name(app: Orchestrator, run_id: str) -> str:
    """Returns only the name of a run's status, such as "running", without reading the run's steps."""
    return Run(app._runtime, run_id)._brief_status().status


class PublishedLookup(NamedTuple):
    """A `PublishedLookup` has, in `found`, the one value that a run has published under a name, if any.

    `version` and `is_open` describe the run just before the value was read.
    """

    found: list[Any]
    version: int
    is_open: bool


def look_up_published(app: Orchestrator, run_id: str, name: str) -> PublishedLookup:
    """Reads the value that a run has last published under this name, as plain JSON, without waiting."""
    name, stream = check_name(name, "A published value's name"), RUN_PREFIX + check_name(run_id, "The id")
    version = app._runtime.read(lambda connection, _: log.versions(connection, [stream]))[stream]
    is_open = run_status_name(app, run_id) in OPEN_STATUSES
    found = app._runtime.read(lambda connection, _: runs.published(connection, stream, name))
    return PublishedLookup(list(map(codec_metadata.remove, found)), version, is_open)


def run_frames(run: Run, after: int, until: int | datetime | None) -> Iterator[Frame]:
    """Yields a run's events one at a time, each with what it changed, so that the caller can stop early."""
    return run._frames(after, until)


def changes_besides_progress(run: Run, version: int, limit: int) -> list[Event]:
    """Returns a run's first `limit` events after `version` that are more than routine progress of tasks.

    Examples are a cancel, a signal, an operator's resolution and the run's end.
    """
    events = run.events(after=version, type=SIGNIFICANT_EVENTS)
    # A step may emit an event of its own under any name.
    return list(islice((each for each in events if not each.emitted), limit))


def describe_saga(app: Orchestrator, name: str) -> tuple[Plan, Any]:
    """Returns the steps and settings of a saga's latest version, and the JSON Schema of its input."""
    program = app._runtime.registry.find(name)
    return program.graph.plan, program.input.json_schema(by_alias=True)


def artifact_json(app: Orchestrator, digest: str) -> bytes:
    """Returns the JSON text of the large result that is stored under the hash `digest`."""
    if not store_artifacts.is_hash(digest):
        raise NotFound("An artifact's hash has 64 hexadecimal digits.")
    try:
        return app._runtime.config.storage.artifacts.files.get(digest, "")
    except FolderUnavailable:
        raise
    except MissingFile as error:
        raise NotFound(str(error)) from None


def open_escalation(app: Orchestrator, escalation_id: str) -> Escalation:
    """Returns the open escalation with this id, or raises `NotFound`."""
    stream, version = parse_id(escalation_id)
    for found in escalations.list_open(app._runtime, EscalationFilter(stream=stream, version=version)):
        return found
    raise NotFound(f"There is no open escalation with the id {escalation_id!r}.")


def resolve_escalation(app: Orchestrator, escalation_id: str, resolution: ResolutionInput) -> None:
    """Applies an operator's action to the escalation with this id, without first loading its details."""
    escalations.resolve_one(app._runtime, escalation_id, resolution)


def bid(decision: Decision, bidder: str, cost: float, offers: Mapping[str, Any], reason: str) -> None:
    """Places a bid in an auction, as `Decision.bid` does.

    `offers` are the bid's terms besides its cost. They come as a mapping and not as keyword arguments, so
    that a term's name cannot clash with a parameter's.
    """
    decision._bid(bidder, cost, offers, reason)


def open_auction_with_bids(app: Orchestrator) -> str | None:
    """Returns the id of an open auction that has a sealed bid, if there is one."""
    close_overdue(app._runtime.requester)
    return app._runtime.database.read(decision_queries.open_auction_with_bids)


def marker_with_via(app: Orchestrator, marker: Marker) -> Marker:
    """Returns a marker (a key that agents compete for) with the `via` field of each claim filled in.

    `via` names the access token that made the claim on the agent's behalf.
    """
    return with_via(
        marker, app._runtime.database.read(partial(delegated_claims.marker_claim_actors, keys=[marker.key]))
    )


def seconds_until(app: Orchestrator, moment: datetime) -> float:
    """Returns the time from now until `moment` by the database's clock. It is negative for a past moment."""
    return (to_us(moment) - app._runtime.database.now_us()) / 1e6
