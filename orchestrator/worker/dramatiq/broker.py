"""This module connects to a Dramatiq broker, and sends it a message whenever a queue has ready tasks.

A message carries no data and only wakes the workers. The tasks themselves stay in the event log.
"""

import atexit
import logging
import re
import threading
import time
from collections.abc import Callable, Iterable
from hashlib import sha256
from typing import Any
from urllib.parse import urlsplit

from dramatiq import Broker, Message

from orchestrator.engine.group_commit import CommitHook
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, missing_extra
from orchestrator.observability.error_text import PROCESS
from orchestrator.rules.lanes import read_lane

logger = logging.getLogger("orchestrator")

# The actor that receives every message.
ACTOR = "orchestrator.wake"

_VALID_QUEUE_NAME = re.compile(r"[A-Za-z0-9_-]{1,100}")
# One message stands for all the tasks that a queue has gained in this time.
_BATCH_S = 0.05
# The publisher's thread ends after being idle for this long.
_IDLE_S = 2.0
_FLUSH_S = 2.0
_ADVICE = "Give a URL such as redis://host:6379/0 or amqp://user:password@host:5672, or a Dramatiq broker."


def broker_from(given: object) -> Broker:
    """Returns the given broker, or creates one from a URL without connecting or making it the global one."""
    if isinstance(given, Broker):
        return given
    if not isinstance(given, str):
        raise InvalidInput(f"broker cannot be {type(given).__name__}. {_ADVICE}")
    url = given.strip()
    make = _BROKER_FACTORIES.get(url.partition("://")[0])
    if make is None:
        raise InvalidInput(f"The broker URL is not one of Redis or RabbitMQ. {_ADVICE}")
    try:
        # With a slash in the password, the rest of it would be taken for a path and shown in errors.
        if "@" in "".join(urlsplit(url.partition(";")[0])[2:]):
            raise ValueError
        return make(url)
    except (ValueError, TypeError):
        # The original error is dropped, because its message may contain the password.
        raise InvalidInput(
            f"The broker URL cannot be read. Percent-encode any of @ / ? # in its password. {_ADVICE}"
        ) from None


def is_empty(broker: Any, queue: str) -> bool:
    """Returns whether a Dramatiq queue is empty, or True if this kind of broker cannot be asked.

    Raises the broker's own error if it cannot be reached.
    """
    if hasattr(broker, "get_queue_message_counts"):
        # This declares the queue, too, in case it was deleted.
        return not broker.get_queue_message_counts(queue)[0]
    if hasattr(broker, "namespace") and hasattr(broker, "client"):
        return not broker.client.llen(f"{broker.namespace}:{queue}")
    return True


def close_connection(broker: Any) -> None:
    """Closes this thread's connection to RabbitMQ, which would drop a connection that is left idle."""
    if hasattr(type(broker), "connection"):
        del broker.connection


def describe_error(error: Exception) -> str:
    """Returns a message about a broker's error, with credentials redacted and advice on what to check."""
    cause = PROCESS.message(error).strip().partition("\n")[0] or PROCESS.text(repr(error))
    is_about_credentials = any(word in repr(error).lower() for word in ("auth", "password", "access_refused"))
    advice = (
        "Check the user and password in its URL"
        if is_about_credentials
        else "Check its URL, and that it runs"
    )
    return f"The broker failed: {cause.rstrip('.')}. {advice}."


def _redis(url: str) -> Broker:
    try:
        from dramatiq.brokers.redis import RedisBroker
    except ImportError as error:
        raise missing_extra("A Redis broker", "redis", "redis") from error
    return RedisBroker(url=url)  # type: ignore[no-untyped-call]


def _rabbitmq(url: str) -> Broker:
    try:
        from dramatiq.brokers.rabbitmq import RabbitmqBroker
    except ImportError as error:
        raise missing_extra("A RabbitMQ broker", "pika", "rabbitmq") from error
    return RabbitmqBroker(url=url)


_BROKER_FACTORIES: dict[str, Callable[[str], Broker]] = {
    **dict.fromkeys(("redis", "rediss", "unix"), _redis),
    **dict.fromkeys(("amqp", "amqps"), _rabbitmq),
}


def queue_for(queue: str) -> str:
    """Returns the name of the Dramatiq queue that carries the messages for one of our queues.

    It is never a user's own Dramatiq queue, whose consumers would discard messages for an unknown actor.
    """
    name = queue if _VALID_QUEUE_NAME.fullmatch(queue) else sha256(queue.encode()).hexdigest()[:16]
    return f"orchestrator.{name}"


def _send_wake_up(broker: Broker, queue: str) -> None:
    broker.declare_queue(queue_for(queue))
    broker.enqueue(Message(queue_name=queue_for(queue), actor_name=ACTOR, args=(), kwargs={}, options={}))


class Publisher(CommitHook):
    """A `Publisher` sends the broker a wake-up message for each queue in which a commit has left ready tasks.

    It sends from its own thread, so a slow or dead broker delays no commit. A message that cannot be sent is
    dropped, because workers regularly send new messages for the ready tasks in the database.
    """

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._changed = threading.Condition()
        self._unsent: set[str] = set()
        self._is_sending = False
        self._has_thread = False
        self._is_failing = False

    def offer(self, lanes: Iterable[str]) -> None:
        """Schedules a wake-up message for the queue of each lane (a group of ready tasks). Does not block."""
        # A lane without code is for external agents, which do not use the broker.
        queues = {lane.queue for lane in map(read_lane, lanes) if lane.code is not None}
        with self._changed:
            self._unsent |= queues
            if queues and not self._has_thread:
                threading.Thread(target=self._serve, name="orchestrator-publisher", daemon=True).start()
                atexit.register(self.flush)
                self._has_thread = True
            self._changed.notify_all()

    def flush(self) -> None:
        """Waits a short time for the queued messages to be sent."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._unsent or self._is_sending), _FLUSH_S)

    def after_commit(self, transaction: Transaction) -> None:
        if transaction.ready_lanes:
            self.offer(transaction.ready_lanes)

    def on_error(self, error: Exception) -> None:
        logger.error("No more messages go to the broker: %s: %s", type(error).__name__, error)

    def _serve(self) -> None:
        while batch := self._next_batch():
            try:
                for queue in batch:
                    # One waiting message is enough, and more would pile up while no worker runs.
                    if is_empty(self._broker, queue_for(queue)):
                        _send_wake_up(self._broker, queue)
                self._is_failing = False
            except Exception as error:
                if not self._is_failing:
                    logger.warning("%s No work is lost.", describe_error(error))
                self._is_failing = True
                close_connection(self._broker)
            with self._changed:
                self._is_sending = False
                self._changed.notify_all()
            time.sleep(_BATCH_S)
        close_connection(self._broker)

    def _next_batch(self) -> set[str]:
        """Waits for queues that need a wake-up message, and returns their names.

        Returns an empty set if none comes for a while, and the sending thread then ends.
        """
        with self._changed:
            self._changed.wait_for(lambda: self._unsent, _IDLE_S)
            batch, self._unsent = self._unsent, set()
            self._has_thread = self._is_sending = bool(batch)
            if not batch:
                atexit.unregister(self.flush)
            return batch
