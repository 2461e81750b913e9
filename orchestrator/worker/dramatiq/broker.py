"""Tells the broker of ready tasks, from a thread of its own: a slow or dead broker holds up no commit.

MERGED: Our one kind of message, and the Dramatiq queues that carry it.

MERGED: Makes a Dramatiq broker from a URL, and knows the little that differs between brokers.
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

_ADVICE = "Give a URL such as redis://host:6379/0 or amqp://user:password@host:5672, or a Dramatiq broker."


def broker_from(given: object) -> Broker:
    """Nothing connects yet, and Dramatiq's global broker is left alone."""
    if isinstance(given, Broker):
        return given
    if not isinstance(given, str):
        raise InvalidInput(f"broker cannot be {type(given).__name__}. {_ADVICE}")
    url = given.strip()
    make = _MAKERS.get(url.partition("://")[0])
    if make is None:
        raise InvalidInput(f"The broker URL is not one of Redis or RabbitMQ. {_ADVICE}")
    try:
        # With a slash in the password, the rest of it would be taken for a path and shown in errors.
        if "@" in "".join(urlsplit(url.partition(";")[0])[2:]):
            raise ValueError
        return make(url)
    except (ValueError, TypeError):
        # Its own message may repeat the password.
        raise InvalidInput(
            f"The broker URL cannot be read. Percent-encode any of @ / ? # in its password. {_ADVICE}"
        ) from None


def is_empty(broker: Any, queue: str) -> bool:
    """True also where we cannot ask. It raises if the broker cannot be reached."""
    if hasattr(broker, "get_queue_message_counts"):
        # This declares the queue, too, in case it was deleted.
        return not broker.get_queue_message_counts(queue)[0]
    if hasattr(broker, "namespace") and hasattr(broker, "client"):
        return not broker.client.llen(f"{broker.namespace}:{queue}")
    return True


def hang_up(broker: Any) -> None:
    """RabbitMQ's broker has a connection for each thread, which dies of neglect if it is left idle."""
    if hasattr(type(broker), "connection"):
        del broker.connection


def explain(error: Exception) -> str:
    cause = PROCESS.message(error).strip().partition("\n")[0] or PROCESS.text(repr(error))
    secret = any(word in repr(error).lower() for word in ("auth", "password", "access_refused"))
    advice = "Check the user and password in its URL" if secret else "Check its URL, and that it runs"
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


_MAKERS: dict[str, Callable[[str], Broker]] = {
    **dict.fromkeys(("redis", "rediss", "unix"), _redis),
    **dict.fromkeys(("amqp", "amqps"), _rabbitmq),
}


ACTOR = "orchestrator.wake"

_PLAIN = re.compile(r"[A-Za-z0-9_-]{1,100}")


def queue_for(queue: str) -> str:
    """Never a user's own Dramatiq queue, whose consumers discard the messages of actors that they lack."""
    return f"orchestrator.{queue if _PLAIN.fullmatch(queue) else sha256(queue.encode()).hexdigest()[:16]}"


def send(broker: Broker, queue: str) -> None:
    broker.declare_queue(queue_for(queue))
    broker.enqueue(Message(queue_name=queue_for(queue), actor_name=ACTOR, args=(), kwargs={}, options={}))


logger = logging.getLogger("orchestrator")

# One message stands for all the tasks that a queue gained in this time.
_GATHER_S = 0.05
_IDLE_S = 2.0
_FAREWELL_S = 2.0


class Publisher(CommitHook):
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
                    if is_empty(self._broker, queue_for(queue)):
                        send(self._broker, queue)
                self._failing = False
            except Exception as error:
                if not self._failing:
                    logger.warning("%s No work is lost.", explain(error))
                self._failing = True
                hang_up(self._broker)
            with self._changed:
                self._sending = False
                self._changed.notify_all()
            time.sleep(_GATHER_S)
        hang_up(self._broker)

    def _take(self) -> set[str]:
        with self._changed:
            self._changed.wait_for(lambda: self._unsent, _IDLE_S)
            batch, self._unsent = self._unsent, set()
            self._serving = self._sending = bool(batch)
            if not batch:
                atexit.unregister(self.flush)
            return batch
