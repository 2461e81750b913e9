"""Tells the broker of ready tasks, from a thread of its own: a slow or dead broker holds up no commit."""

import atexit
import logging
import threading
import time
from collections.abc import Iterable

from dramatiq import Broker

from orchestrator.engine.engine import Rider
from orchestrator.engine.transaction import Transaction
from orchestrator.rules.lanes import read_lane
from orchestrator.workers.broker import connecting, messages

logger = logging.getLogger("orchestrator")

# One message stands for all the tasks that a queue gained in this time.
_GATHER_S = 0.05
_IDLE_S = 2.0
_FAREWELL_S = 2.0


class Publisher(Rider):
    """A message that cannot be sent is dropped, since hosts refill the broker from the log."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._changed = threading.Condition()
        self._unsent: set[str] = set()
        self._sending = False
        self._serving = False
        self._failing = False

    def offer(self, lanes: Iterable[str]) -> None:
        # Outside agents are not behind the broker.
        queues = {lane.queue for lane in map(read_lane, lanes) if lane.code is not None}
        with self._changed:
            self._unsent |= queues
            if queues and not self._serving:
                threading.Thread(target=self._serve, name="orchestrator-publisher", daemon=True).start()
                atexit.register(self.flush)
                self._serving = True
            self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._unsent or self._sending), _FAREWELL_S)

    def arrive(self, transaction: Transaction) -> None:
        if transaction.offered:
            self.offer(transaction.offered)

    def eject(self, error: Exception) -> None:
        logger.error("No more messages go to the broker: %s: %s", type(error).__name__, error)

    def _serve(self) -> None:
        while batch := self._take():
            try:
                for queue in batch:
                    # One says as much as many, and with no host to consume them they would pile up.
                    if connecting.is_empty(self._broker, messages.queue_for(queue)):
                        messages.send(self._broker, queue)
                self._failing = False
            except Exception as error:
                if not self._failing:
                    logger.warning("%s No work is lost.", connecting.explain(error))
                self._failing = True
                connecting.hang_up(self._broker)
            with self._changed:
                self._sending = False
                self._changed.notify_all()
            time.sleep(_GATHER_S)
        connecting.hang_up(self._broker)

    def _take(self) -> set[str]:
        with self._changed:
            self._changed.wait_for(lambda: self._unsent, _IDLE_S)
            batch, self._unsent = self._unsent, set()
            self._serving = self._sending = bool(batch)
            if not batch:
                atexit.unregister(self.flush)
            return batch
