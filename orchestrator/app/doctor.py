"""Checks that a deployment is fit to work."""

from orchestrator.app import deploy_check
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.clock import now_us, steady
from orchestrator.durations import in_words, to_us
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.queries import queues, ready_tasks, registers, views
from orchestrator.queries.queue_snapshot import QueueSettings
from orchestrator.queries.workers import WorkerDirectory
from orchestrator.rules.lanes import brief, read_lane
from orchestrator.store import log, schema, test_clock
from orchestrator.store.connection import Connection
from orchestrator.store.database import Blocker, Finding

_CLOCK_SLACK_S = 2.0
_OVERDUE_S = 60


def examine(app: Orchestrator, *, with_code: bool = False) -> list[Finding]:
    """A database that cannot be opened is raised, since no other check could follow."""
    runtime, database = app._runtime, app._runtime.database
    revision = database.read(lambda connection: schema.revision_of(connection, database.name))
    began = steady()
    database.read(lambda connection: connection.has_tables())
    first = [
        Finding("connection", "ok", f"{database.name} answers in {(steady() - began) * 1000:.1f} ms."),
        _schema(revision),
    ]
    blockers = database.blockers()
    first += (
        map(_blocked, blockers) if blockers else [Finding("locks", "ok", "No transaction holds work up.")]
    )
    if any(each.stops_all for each in blockers):
        # Other checks might wait for it too, and would blame the workers.
        return first
    return [
        *first,
        *database.examine(),
        database.read(_clock),
        *database.read(of_the_work),
        *(deploy_check.open_runs(runtime) + deploy_check.schedules(runtime) if with_code else []),
        *([] if runtime.fleet is None else [runtime.fleet.examine()]),
    ]


def of_the_work(connection: Connection) -> list[Finding]:
    """What is held up, and by what."""
    return [*_queues(connection), *_registers(connection), *_views(connection)]


def _blocked(blocker: Blocker) -> Finding:
    runs = [stream.removeprefix(RUN_PREFIX) for stream in blocker.streams]
    return Finding("locks", "fault" if runs or blocker.stops_all else "warning", blocker.detail, runs)


def _schema(revision: str | None) -> Finding:
    if revision in schema.REVISIONS:
        return Finding("schema", "ok", f"At {revision}, which is this release's.")
    return Finding(
        "schema", "warning", f"At {revision}, from a later release. This one can share it; upgrade soon."
    )


def _clock(connection: Connection) -> Finding:
    if ahead_us := test_clock.ahead_us(connection):
        moved = in_words(ahead_us / 1e6)
        return Finding(
            "clock", "warning", f"`testing.advance` has moved this database's clock {moved} ahead."
        )
    last = log.last(connection)
    log_us = connection.now_us()
    skew_s = (now_us() - log_us) / 1e6
    behind_s = 0 if last is None else (last.at_us - log_us) / 1e6
    if behind_s > _CLOCK_SLACK_S:
        return Finding(
            "clock",
            "fault",
            f"The latest event is {behind_s:,.0f} s in the future, so the clock has gone back. "
            "Leases and delays will end that much late.",
        )
    if abs(skew_s) > _CLOCK_SLACK_S:
        return Finding(
            "clock",
            "warning",
            f"This machine is {abs(skew_s):,.0f} s {'ahead of' if skew_s > 0 else 'behind'} the database. "
            "Leases and delays follow the database's clock, so see that it is the right one.",
        )
    return Finding("clock", "ok", "This machine, the database and the latest event agree.")


def _queues(connection: Connection) -> list[Finding]:
    roster, found = WorkerDirectory(connection), dict[tuple[str, str], Finding]()
    for queue in sorted(QueueSettings(connection).paused):
        found[queue, "paused"] = Finding("queues", "warning", f"Queue {queue!r} is paused.")
    for detail in roster.blocked():
        found[detail, "loop"] = Finding("queues", "fault", detail)
    holders = ((text, roster.owner(brief(owner))) for text, _, owner, _ in queues.running(connection))
    orphaned = [text for text, holder in holders if holder and holder.state == "dead"]
    for text in (*ready_tasks.lanes(connection), *orphaned):
        lane = read_lane(text)
        worker, queue = roster.lacking([text]), lane.queue
        if worker and lane.code:
            detail = f"Queue {queue!r} has work but no worker: it waits for {worker}."
            found.setdefault((queue, "worker"), Finding("queues", "fault", detail))
        elif not roster.able(lane):
            # An agent is heard only when it claims, so one may be about to.
            detail = (
                f"Queue {queue!r} has work for outside agents, and none that can take it has asked lately."
            )
            found[queue, "agent"] = Finding("queues", "warning", detail)
    return list(found.values()) or [Finding("queues", "ok", "No ready task lacks a worker.")]


def _registers(connection: Connection) -> list[Finding]:
    found = [
        Finding("breakers", "warning", f"Breaker {each.name!r} is {each.state.replace('_', '-')}.")
        for each in registers.breakers(connection)
        if each.state != "closed"
    ]
    for each in registers.schedules(connection):
        if (late_s := (connection.now_us() - to_us(each.next_at)) / 1e6) > _OVERDUE_S:
            detail = f"Schedule {each.name!r} is {late_s:,.0f} s overdue: no worker has saga {each.saga!r}."
            found.append(Finding("schedules", "fault", detail))
    return found


def _views(connection: Connection) -> list[Finding]:
    found = []
    for each in views.statuses(connection, ()):
        if each.error:
            found.append(Finding("views", "fault", f"View {each.name!r} has stopped. {each.error}"))
        elif each.lag_seconds > _OVERDUE_S:
            idle = "" if each.owner else ", and no worker is running it"
            detail = f"View {each.name!r} is {each.lag_seconds:,.0f} s behind{idle}."
            found.append(Finding("views", "warning", detail))
    return found
