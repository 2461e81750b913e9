"""This module checks the health of a deployment, for `orchestrator doctor` and the web console."""

from orchestrator.app import deploy_check
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.clock import now_us, steady
from orchestrator.durations import in_words, to_us
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.queries import non_run_streams, queues, ready_tasks, view_status
from orchestrator.queries.queue_snapshot import QueueSettings
from orchestrator.queries.workers import WorkerDirectory
from orchestrator.rules.lanes import read_lane, shorten
from orchestrator.store import log, schema, test_clock
from orchestrator.store.connection import Connection
from orchestrator.store.database import Blocker, Finding

# Two clocks that differ by less than this count as agreeing.
_CLOCK_TOLERANCE_S = 2.0
# A schedule or a view that is later than this is reported.
_OVERDUE_S = 60
_CODE_CHECKS = deploy_check.open_runs, deploy_check.entities, deploy_check.schedules


def examine(app: Orchestrator, *, with_code: bool = False) -> list[Finding]:
    """Runs every health check, and returns the findings. Raises if the database cannot be opened.

    `with_code` also checks that the application's sagas can finish the open runs and start the scheduled
    ones, and that its entities can read their states. That replays each open workflow, with no effects.
    """
    runtime, database = app._runtime, app._runtime.database
    revision = database.read(lambda connection: schema.revision_of(connection, database.name))
    started = steady()
    database.read(lambda connection: connection.has_tables())
    findings = [
        Finding("connection", "ok", f"{database.name} answers in {(steady() - started) * 1000:.1f} ms."),
        _check_schema(revision),
    ]
    blockers = database.blockers()
    findings += (
        map(_blocker_finding, blockers)
        if blockers
        else [Finding("locks", "ok", "No transaction holds work up.")]
    )
    if any(each.stops_all for each in blockers):
        # The other checks might block on the same lock, and would wrongly blame the workers.
        return findings
    return [
        *findings,
        *database.diagnose(),
        database.read(_check_clock),
        *database.read(check_work),
        *(finding for check in (_CODE_CHECKS if with_code else ()) for finding in check(runtime)),
        *([] if runtime.broker_binding is None else [runtime.broker_binding.diagnose()]),
    ]


def check_work(connection: Connection) -> list[Finding]:
    """Reports the queues, circuit breakers, schedules and views (users' own projections) that are stuck."""
    return [
        *_check_queues(connection),
        *_check_breakers(connection),
        *_check_schedules(connection),
        *_check_views(connection),
    ]


def _blocker_finding(blocker: Blocker) -> Finding:
    runs = [stream.removeprefix(RUN_PREFIX) for stream in blocker.streams]
    return Finding("locks", "fault" if runs or blocker.stops_all else "warning", blocker.detail, runs)


def _check_schema(revision: str | None) -> Finding:
    if revision in schema.REVISIONS:
        return Finding("schema", "ok", f"At {revision}, which is this release's.")
    return Finding(
        "schema", "warning", f"At {revision}, from a later release. This one can share it; upgrade soon."
    )


def _check_clock(connection: Connection) -> Finding:
    if ahead_us := test_clock.ahead_us(connection):
        moved = in_words(ahead_us / 1e6)
        return Finding(
            "clock", "warning", f"`testing.advance` has moved this database's clock {moved} ahead."
        )
    last = log.last(connection)
    log_us = connection.now_us()
    skew_s = (now_us() - log_us) / 1e6
    behind_s = 0 if last is None else (last.at_us - log_us) / 1e6
    if behind_s > _CLOCK_TOLERANCE_S:
        return Finding(
            "clock",
            "fault",
            f"The latest event is {behind_s:,.0f} s in the future, so the clock has gone back. "
            "Leases and delays will end that much late.",
        )
    if abs(skew_s) > _CLOCK_TOLERANCE_S:
        return Finding(
            "clock",
            "warning",
            f"This machine is {abs(skew_s):,.0f} s {'ahead of' if skew_s > 0 else 'behind'} the database. "
            "Leases and delays follow the database's clock, so see that it is the right one.",
        )
    return Finding("clock", "ok", "This machine, the database and the latest event agree.")


def _check_queues(connection: Connection) -> list[Finding]:
    """Reports paused queues, blocked event loops, and tasks that no live worker or agent can take."""
    directory, found = WorkerDirectory(connection), dict[tuple[str, str], Finding]()
    for queue in sorted(QueueSettings(connection).paused):
        found[queue, "paused"] = Finding("queues", "warning", f"Queue {queue!r} is paused.")
    for detail in directory.describe_blocked_loops():
        found[detail, "loop"] = Finding("queues", "fault", detail)
    owners = ((each.lane, directory.owner(shorten(each.owner))) for each in queues.running_counts(connection))
    lanes_of_dead_owners = [lane for lane, owner in owners if owner and owner.state == "dead"]
    for encoded in (*ready_tasks.lanes(connection), *lanes_of_dead_owners):
        lane = read_lane(encoded)
        worker, queue = directory.describe_missing_worker([encoded]), lane.queue
        if worker and lane.code:
            detail = f"Queue {queue!r} has work but no worker: it waits for {worker}."
            found.setdefault((queue, "worker"), Finding("queues", "fault", detail))
        elif not directory.able_to_run(lane):
            # This is only a warning: an agent is seen only when it claims, and one may be about to.
            detail = (
                f"Queue {queue!r} has work for external agents, and none that can take it has asked lately."
            )
            found[queue, "agent"] = Finding("queues", "warning", detail)
    return list(found.values()) or [Finding("queues", "ok", "No ready task lacks a worker.")]


def _check_breakers(connection: Connection) -> list[Finding]:
    return [
        Finding("breakers", "warning", f"Breaker {each.name!r} is {each.state.replace('_', '-')}.")
        for each in non_run_streams.breakers(connection)
        if each.state != "closed"
    ]


def _check_schedules(connection: Connection) -> list[Finding]:
    found = []
    for each in non_run_streams.schedules(connection):
        if (late_s := (connection.now_us() - to_us(each.next_at)) / 1e6) > _OVERDUE_S:
            detail = f"Schedule {each.name!r} is {late_s:,.0f} s overdue: no worker has saga {each.saga!r}."
            found.append(Finding("schedules", "fault", detail))
    return found


def _check_views(connection: Connection) -> list[Finding]:
    found = []
    for each in view_status.statuses(connection, ()):
        if each.error:
            found.append(Finding("views", "fault", f"View {each.name!r} has stopped. {each.error}"))
        elif each.lag_seconds > _OVERDUE_S:
            idle = "" if each.owner else ", and no worker is running it"
            detail = f"View {each.name!r} is {each.lag_seconds:,.0f} s behind{idle}."
            found.append(Finding("views", "warning", detail))
    return found
