"""How long ended runs keep their events in the log, and the thread that sees to it."""

import logging
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from orchestrator.durations import Duration, seconds
from orchestrator.errors import DefinitionError, OrchestratorError

logger = logging.getLogger("orchestrator")

DEFAULT_AGE_S = 7 * 86_400.0
# Workers that are restarted more often than they compact must still get round to it.
_FIRST_WITHIN_S = 60


@dataclass(frozen=True, slots=True)
class Retention:
    """Has an application's workers compact `every` so often, as `Orchestrator.compact` does.

    A failure is any run that did not complete.
    """

    older_than: Duration = DEFAULT_AGE_S
    failures_older_than: Duration | None = None
    every: Duration = 3_600

    def __post_init__(self) -> None:
        seconds(self.older_than, "older_than", DefinitionError)
        seconds(self.every, "every", DefinitionError, zero=False)
        if self.failures_older_than is not None:
            seconds(self.failures_older_than, "failures_older_than", DefinitionError)


@contextmanager
def enforced(retention: Retention, compact: Callable[[threading.Event], object]) -> Iterator[None]:
    """`compact` returns soon after its event is set."""
    over, every_s = threading.Event(), seconds(retention.every, "every")

    def keep() -> None:
        # At random, so that workers that start together do not all do the same work.
        pause_s = min(every_s, _FIRST_WITHIN_S) * random.SystemRandom().random()
        while not over.wait(min(pause_s, threading.TIMEOUT_MAX)):
            pause_s = every_s
            try:
                compact(over)
            except OrchestratorError as error:
                logger.error("A compaction has failed, and will be tried again. %s", error)
            except Exception:
                logger.exception("A compaction has failed, and will be tried again.")

    thread = threading.Thread(target=keep, name="orchestrator-retention", daemon=True)
    thread.start()
    try:
        yield
    finally:
        over.set()
        # Whatever it is in the middle of is safe to cut short.
        thread.join(5)
