"""The faults. Each is tried just after some orders are released, and says whether it landed."""

import re
import signal
import time

from tests.chaos.receipts import Receipts
from tests.chaos.setup import CLIENTS, LEASE_S
from tests.servers.hangs import frozen

_NO_ROOM = re.compile("disk is full|disk may be full|No space left on device")
_NO_ANSWER = re.compile("has not answered")
# Well beyond the time after which a connection is given up.
_SILENCE_S = 20


def _busy_worker(stage, chance):
    """None if the work was done before any was seen at it."""
    names = set()

    def look():
        names.update(stage.holders() & stage.awake())
        return names or stage.is_at_rest()

    # The pause spreads the faults over the steps of an order.
    time.sleep(chance.uniform(0, 0.15))
    stage.wait_until("a worker took the work", look)
    return chance.choice(sorted(names)) if names else None


def _still_holds(stage, name):
    """Asked once it can do no more, since it may have finished its steps just before the signal."""
    return name in (stage.within(0, stage.holders) or ())


def kill_worker(stage, chance):
    if not (name := _busy_worker(stage, chance)):
        return False
    stage.replace(name)
    return _still_holds(stage, name)


def freeze_worker(stage, chance):
    if not (name := _busy_worker(stage, chance)):
        return False
    stage.freeze(name, LEASE_S * chance.uniform(1.2, 2.5))
    return _still_holds(stage, name)


def kill_client(stage, chance):
    """It lands only between a call and its receipt."""
    role = f"client{chance.randrange(CLIENTS)}"
    receipts = Receipts(stage.folder, role)

    def is_calling():
        return receipts.last().startswith(("starting", "cancelling"))

    def look():
        # Often, since `wait_until` pauses for longer than a call takes.
        return any(is_calling() or time.sleep(0.0005) for _ in range(200)) or stage.all_placed()

    stage.wait_until("a client called", look)
    member = stage.kill(stage.name_of(role))
    landed = is_calling()
    stage.start(member.role, member.command)
    return landed


def kill_follower(stage, chance):
    stage.replace(stage.name_of("follower"))
    return True


def _amid_work(act):
    def fault(stage, chance):
        if busy := _busy_worker(stage, chance):
            act(stage, chance.uniform(0, 2 * LEASE_S))
        return bool(busy)

    return fault


def _reports(stage, words):
    return sum(len(words.findall(stage.nursery.output(name))) for name in stage.names)


def refusals(stage):
    """How often the workers and the clients have said that a write failed for want of room."""
    return _reports(stage, _NO_ROOM)


def _goes_unanswered(stage, before):
    """Whether a worker or a client gives a connection up, and says so."""
    return bool(stage.within(_SILENCE_S, lambda: _reports(stage, _NO_ANSWER) > before))


def silence_links(stage, chance):
    """Every open connection passes nothing more, for good. New ones work."""
    if not _busy_worker(stage, chance):
        return False
    before = _reports(stage, _NO_ANSWER)
    stage.cluster.relays[0].silence()
    return _goes_unanswered(stage, before)


def freeze_backends(stage, chance):
    if not _busy_worker(stage, chance):
        return False
    before = _reports(stage, _NO_ANSWER)
    with frozen(stage.postgres.backends()):
        landed = _goes_unanswered(stage, before)
        stage.within(chance.uniform(0, 3), lambda: False)
    return landed


def fail_over(stage, chance):
    """The primary hangs, and its standby is promoted. It lands once a worker has stored a result there."""
    results = "SELECT count(*) FROM orchestrator_events WHERE type = 'TaskCompleted'"
    with stage.cluster.standby() as standby:
        # The work may have been finished while the standby was made.
        stage.release(CLIENTS)
        if not _busy_worker(stage, chance):
            return False
        with stage.cluster.failing_over(standby):
            before = standby.sql(results)
            stage.release(CLIENTS)
            return bool(stage.within(2 * _SILENCE_S, lambda: standby.sql(results) > before))


def fill_disk(stage, chance):
    """It lands once a write has failed. Until then, the database is using up room that its files had."""
    before = refusals(stage)

    def has_failed():
        stage.disk.fill()
        return refusals(stage) > before

    try:
        while not (failed := stage.within(0.1, has_failed)) and stage.released < stage.count:
            stage.wait_until("the orders were placed", lambda: has_failed() or stage.all_placed())
            stage.release(CLIENTS)
        # Long enough for leases to run out.
        stage.within(LEASE_S * chance.uniform(1.2, 2.5), stage.disk.fill)
    finally:
        stage.disk.free()
    if stage.postgres:
        # With no room for its own log, PostgreSQL shuts down, and stays so.
        stage.postgres.revive()
    return bool(failed)


FAULTS = {
    "worker kills": kill_worker,
    "worker freezes": freeze_worker,
    "client kills": kill_client,
    "follower kills": kill_follower,
    "full disks": fill_disk,
    "fast restarts": _amid_work(lambda stage, pause_s: stage.postgres.restart(signal.SIGINT, pause_s)),
    "immediate restarts": _amid_work(lambda stage, pause_s: stage.postgres.restart(signal.SIGQUIT, pause_s)),
    "silent links": silence_links,
    "frozen backends": freeze_backends,
    "failovers": fail_over,
    "Redis restarts": _amid_work(lambda stage, pause_s: stage.redis.restart(signal.SIGKILL, pause_s)),
    "Redis flushes": _amid_work(lambda stage, _: stage.redis.wipe()),
}


def quotas(setup, faults):
    """How many of each kind must land. `faults` counts the workers' kills and freezes."""
    freezes, few = faults // 3, max(faults // 50, 1)
    wanted = {
        "worker kills": faults - freezes,
        "worker freezes": freezes,
        "client kills": max(faults // 10, 1),
        "follower kills": few,
        "full disks": max(faults // 100, 1),
    }
    if setup != "sqlite":
        wanted |= {"fast restarts": few, "immediate restarts": few}
        wanted |= dict.fromkeys(("silent links", "frozen backends", "failovers"), max(faults // 100, 1))
    if setup == "dramatiq":
        wanted |= {"Redis restarts": few, "Redis flushes": few}
    return wanted
