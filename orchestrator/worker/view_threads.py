"""This module updates the user's views (tables derived from the event log) while a worker runs.

Each view has its own thread.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import copy_context

from orchestrator.clock import steady
from orchestrator.engine.view_updates import Progress, ViewFollower
from orchestrator.errors import OrchestratorError
from orchestrator.store import log
from orchestrator.store.database import Database
from orchestrator.worker.attempt import isolated_copy
from orchestrator.worker.config import AppConfig
from orchestrator.worker.settings import WorkerSettings

logger = logging.getLogger("orchestrator")

# The shortest and the longest pause before a view's next batch. It grows while the view does not advance.
_PAUSES_S: dict[Progress, tuple[float, float]] = {
    "moved": (0, 0),
    "current": (0.01, 0.1),
    "held": (0.02, 0.5),
    "stopped": (0.5, 30),
}
# A worker that is told to stop gives its views this long to catch up.
_FINAL_CATCH_UP_S = 1.0
# A view pauses after a batch of fewer events than this. Otherwise it would commit after every engine commit.
_SMALL_BATCH = 200


@contextmanager
def following(config: AppConfig, settings: WorkerSettings, was_stopped: Callable[[], bool]) -> Iterator[None]:
    """Keeps the user's views (tables derived from the event log) updated while the `with` block runs.

    It lets them catch up once more when the block ends. The temporary worker of `app.run` leaves the views
    alone, and that of `app.drain` updates them only at the end.
    """
    database, is_worker = config.engine.database, settings.kind == "worker"
    views = list(config.views.values()) if settings.only_run is None else []
    followers = [
        ViewFollower(config.storage, view, settings.name, settings.lease_s * is_worker, config.redactor)
        for view in views
    ]
    with _in_threads(followers, settings.lease_s) if is_worker else nullcontext():
        yield
    until = steady() + _FINAL_CATCH_UP_S

    def should_continue(progress: Progress) -> bool:
        if was_stopped():
            return progress == "moved" and steady() < until
        return progress == "moved" or (progress == "held" and is_worker)

    for follower in followers:
        # A worker that is told to stop does so even if its database has gone.
        with suppress(*([OrchestratorError] if was_stopped() else [])):
            catch_up(database, follower, should_continue)
            follower.release_lease()


def catch_up(database: Database, follower: ViewFollower, should_continue: Callable[[Progress], bool]) -> None:
    """Applies events to a user's view (tables derived from the log) until it reaches the log's current end.

    It stops early if `should_continue` returns False.
    """
    end = database.read(log.last_position)
    while should_continue(progress := follower.run_batch()) and follower.position < end:
        time.sleep(_PAUSES_S[progress][0])


@contextmanager
def _in_threads(followers: list[ViewFollower], lease_s: float) -> Iterator[None]:
    """Updates each of the user's views (tables derived from the log) in its own thread during the block.

    A follower is the object that updates one view. If the view's handler is still running `lease_s` seconds
    after the block, its follower is removed from `followers`.
    """
    done = threading.Event()
    threads = {
        each: threading.Thread(
            target=isolated_copy(copy_context()).run,
            args=(_follow, each, lease_s, done),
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
        done.set()
        for follower, thread in threads.items():
            thread.join(lease_s)
            if thread.is_alive():
                followers.remove(follower)


def _follow(follower: ViewFollower, lease_s: float, done: threading.Event) -> None:
    """Applies batches of events to a user's view (tables derived from the log) until `done` is set."""
    moved_at, is_failing = steady(), False
    while not done.is_set():
        before = follower.position
        try:
            progress, is_failing = follower.run_batch(), False
        except OrchestratorError as error:
            if not is_failing:
                logger.warning("A view will keep trying: %s", error)
            progress, is_failing = "held", True
        if progress == "moved":
            moved_at = steady()
            progress = "current" if follower.position - before < _SMALL_BATCH else progress
        least_s, most_s = _PAUSES_S[progress]
        pause_s = min(max((steady() - moved_at) / 10, least_s), most_s)
        done.wait(pause_s if progress == "stopped" else min(pause_s, lease_s / 4))
