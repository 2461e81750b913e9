"""This module listens for other processes' `NOTIFY`. Callers also poll, so a lost message is only a delay."""

import math
import os
import selectors
import socket
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from hashlib import sha256

import psycopg

from orchestrator.backoff import Backoff
from orchestrator.clock import steady
from orchestrator.errors import OrchestratorError
from orchestrator.store.connection import Topic
from orchestrator.store.postgres.pipeline import Pipeline, Selector

# How often callers are told to query again although no notification has come: while we listen to all wanted
# topics, and while we do not.
SAFETY_POLL_S = 0.25
UNSUBSCRIBED_POLL_S = 0.05
# The connection stays open this long after the last waiter has left, in case another comes.
_LINGER_S = 10.0
_RETRY_S = 0.25
# How often the listener checks that PostgreSQL still answers.
_CHECK_S = 5.0

# Returns a new connection and our schema, or None behind a pooler, where `LISTEN` does not work.
Connect = Callable[[], tuple[Pipeline, str] | None]


@lru_cache(maxsize=256)
def channel(schema: str, topic: Topic) -> str:
    """Returns the name of the notification channel for a topic, which is different for each schema."""
    return f"orchestrator_{topic}_{sha256(schema.encode()).hexdigest()[:12]}"


class Listener:
    """The listener runs a thread that receives PostgreSQL's notifications, and wakes the waiting callers.

    It also increments `epoch`, the counter that tells callers to query the database again.
    """

    def __init__(self, connect: Connect) -> None:
        # The payload of this process's own notifications, which the listener ignores.
        self.sender = os.urandom(8).hex().encode()
        self._connect = connect
        self._lock = threading.Lock()
        self._epoch = 0
        self._epoch_raised_at = 0.0
        # How often the epoch has risen for each topic's notifications. None counts the other causes.
        self._causes: Counter[Topic | None] = Counter()
        self._callbacks: list[Callable[[], None]] = []
        # How many waiters want each topic, and the topics for which `LISTEN` is in effect.
        self._wanted: Counter[Topic] = Counter()
        self._subscribed: set[Topic] = set()
        self._is_behind_pooler = False
        # One end of a socket pair on whose other end the thread waits. A write wakes it, and closing ends it.
        self._wake_socket: socket.socket | None = None

    @property
    def epoch(self) -> int:
        """A counter that tells callers when to query the database again.

        It rises with each notification, and also at regular intervals in case a notification was lost.
        """
        if not self.seconds_until_poll():
            self._raise_epoch([None])
        return self._epoch

    def epoch_of(self, topics: Iterable[Topic]) -> int:
        """Returns a counter like `epoch`, which the notifications of other topics leave unchanged."""
        if not self.seconds_until_poll():
            self._raise_epoch([None])
        return sum(map(self._causes.__getitem__, topics), self._causes[None])

    def seconds_until_poll(self) -> float:
        """Returns how long it is until `epoch` rises without a notification."""
        is_subscribed = self._subscribed.issuperset(self._wanted)
        interval_s = SAFETY_POLL_S if is_subscribed else UNSUBSCRIBED_POLL_S
        return max(self._epoch_raised_at + interval_s - steady(), 0)

    @contextmanager
    def listening(self, topics: Iterable[Topic], wake: Callable[[], None]) -> Iterator[None]:
        """Listens to these topics during the block, and calls `wake` on any notification."""
        wanted = Counter(topics)
        with self._lock:
            self._callbacks = [*self._callbacks, wake]
            self._wanted = self._wanted + wanted
            if self._wake_socket is None and not self._is_behind_pooler:
                self._wake_socket, thread_socket = socket.socketpair()
                self._wake_socket.setblocking(False)
                name = "orchestrator-listener"
                threading.Thread(
                    target=self._run, args=(self._wake_socket, thread_socket), name=name, daemon=True
                ).start()
            elif self._wake_socket is not None and not self._subscribed.issuperset(wanted):
                with suppress(BlockingIOError):
                    self._wake_socket.send(b"!")
        try:
            yield
        finally:
            with self._lock:
                self._callbacks = [each for each in self._callbacks if each is not wake]
                self._wanted = self._wanted - wanted

    def close(self) -> None:
        with self._lock:
            if self._wake_socket is not None:
                self._wake_socket.close()
            self._wake_socket, self._subscribed = None, set()

    def _raise_epoch(self, causes: Collection[Topic | None]) -> None:
        with self._lock:
            for cause in causes:
                self._causes[cause] += 1
            # This comes last, so that whoever sees the new epoch also sees its causes.
            self._epoch += 1
            if None in causes:
                self._epoch_raised_at = steady()

    def _run(self, wake_socket: socket.socket, thread_socket: socket.socket) -> None:
        """Connects and listens, and connects again after each failure, for as long as anyone waits."""
        backoff = Backoff(math.inf, shortest_s=_RETRY_S, longest_s=_RETRY_S)
        with thread_socket, closing(Selector()) as selector:
            selector.register(thread_socket, selectors.EVENT_READ)
            while self._is_needed(wake_socket):
                # The other connections meet these errors too, and their callers report them.
                with suppress(psycopg.Error, OrchestratorError):
                    if (connected := self._connect()) is None:
                        self._is_behind_pooler = True
                    else:
                        pipeline, schema = connected
                        with closing(pipeline):
                            self._listen(pipeline, schema, wake_socket, thread_socket)
                if selector.select(backoff.next_pause_s()):
                    thread_socket.recv(1024)

    def _is_needed(self, wake_socket: socket.socket) -> bool:
        """Returns whether the listening thread should go on, and deregisters it if it has nothing to do."""
        with self._lock:
            if self._wake_socket is wake_socket and (self._is_behind_pooler or not self._wanted):
                wake_socket.close()
                self._wake_socket, self._subscribed = None, set()
            return self._wake_socket is wake_socket

    def _listen(
        self, pipeline: Pipeline, schema: str, wake_socket: socket.socket, thread_socket: socket.socket
    ) -> None:
        subscribed = self._subscribed = set[Topic]()
        topic_of: dict[bytes, Topic] = {}
        pgconn, needed_at, checked_at = pipeline.raw.pgconn, steady(), steady()
        with closing(Selector()) as selector:
            selector.register(thread_socket, selectors.EVENT_READ)
            selector.register(pgconn.socket, selectors.EVENT_READ)
            try:
                while self._wake_socket is wake_socket and steady() - needed_at < _LINGER_S:
                    # A new topic counts as a change, since its earlier notifications were missed.
                    new_topics = self._wanted.keys() - subscribed
                    changes: set[Topic | None] = {None} if new_topics else set()
                    # Listening again changes nothing, but shows whether PostgreSQL still answers.
                    for topic in new_topics or ([*subscribed] if steady() - checked_at >= _CHECK_S else ()):
                        pipeline.execute(f"LISTEN {channel(schema, topic)}".encode())
                        subscribed.add(topic)
                        topic_of[channel(schema, topic).encode()] = topic
                        checked_at = steady()
                    pgconn.consume_input()
                    while notice := pgconn.notifies():
                        if notice.extra != self.sender:
                            changes.add(topic_of.get(notice.relname))
                    if changes:
                        self._raise_epoch(changes)
                        for wake in self._callbacks:
                            wake()
                    if any(key.fileobj is thread_socket for key, _ in selector.select(_CHECK_S)):
                        thread_socket.recv(1024)
                    needed_at = steady() if self._wanted else needed_at
            finally:
                subscribed.clear()
