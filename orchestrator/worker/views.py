"""Keeps an application's views up to date while a worker runs, each in a thread of its own."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import copy_context

from orchestrator.clock import steady
from orchestrator.engine.views import Progress, ViewFollower
from orchestrator.errors import OrchestratorError
from orchestrator.store import log
from orchestrator.store.database import Database
from orchestrator.worker.attempt import copy_of
from orchestrator.worker.config import Host
from orchestrator.worker.settings import Settings

logger = logging.getLogger("orchestrator")

# The shortest and the longest pause before the next look. It grows with the time since the view last moved.
_PAUSES_S: dict[Progress, tuple[float, float]] = {
    "moved": (0, 0),
    "current": (0.01, 0.1),
    "held": (0.02, 0.5),
    "stopped": (0.5, 30),
}
# A worker that is told to stop gives its views this long to catch up.
_FAREWELL_S = 1.0
# After a batch of fewer, a view pauses. It would otherwise add a commit to each of the engine's.
_FEW_EVENTS = 200


@contextmanager
def following(host: Host, settings: Settings, was_stopped: Callable[[], bool]) -> Iterator[None]:
    """A worker for one run leaves them alone, and `drain` only catches them up at its end."""
    database, is_worker = host.engine.database, settings.kind == "worker"
    views = list(host.views.values()) if settings.only is None else []
    followers = [
        ViewFollower(host.storage, view, settings.name, settings.lease_s * is_worker, host.redactor)
        for view in views
    ]
    with _in_threads(followers, settings.lease_s) if is_worker else nullcontext():
        yield
    until = steady() + _FAREWELL_S

    def goes_on(progress: Progress) -> bool:
        if was_stopped():
            return progress == "moved" and steady() < until
        return progress == "moved" or (progress == "held" and is_worker)

    for follower in followers:
        # A worker that is told to stop does so even if its database has gone.
        with suppress(*([OrchestratorError] if was_stopped() else [])):
            catch_up(database, follower, goes_on)
            follower.leave()


def catch_up(database: Database, follower: ViewFollower, goes_on: Callable[[Progress], bool]) -> None:
    """As far as the log went when this was called."""
    end = database.read(log.last_position)
    while goes_on(progress := follower.turn()) and follower.position < end:
        time.sleep(_PAUSES_S[progress][0])


@contextmanager
def _in_threads(followers: list[ViewFollower], lease_s: float) -> Iterator[None]:
    """One whose handler still hangs a lease after the end is taken out of `followers`."""
    over = threading.Event()
    threads = {
        each: threading.Thread(
            target=copy_of(copy_context()).run,
            args=(_follow, each, lease_s, over),
            name="orchestrator-view",
            daemon=True,
        )
        for each in followers
    }
    for thread in threads.values():
        thread.start()
    try:
        yield
    finally:
        over.set()
        for follower, thread in threads.items():
            thread.join(lease_s)
            if thread.is_alive():
                followers.remove(follower)


def _follow(follower: ViewFollower, lease_s: float, over: threading.Event) -> None:
    moved_at, is_failing = steady(), False
    while not over.is_set():
        before = follower.position
        try:
            progress, is_failing = follower.turn(), False
        except OrchestratorError as error:
            if not is_failing:
                logger.warning("A view will keep trying: %s", error)
            progress, is_failing = "held", True
        if progress == "moved":
            moved_at = steady()
            progress = "current" if follower.position - before < _FEW_EVENTS else progress
        least_s, most_s = _PAUSES_S[progress]
        pause_s = min(max((steady() - moved_at) / 10, least_s), most_s)
        over.wait(pause_s if progress == "stopped" else min(pause_s, lease_s / 4))
