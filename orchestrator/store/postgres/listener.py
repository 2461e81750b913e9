"""Hears other processes' `NOTIFY`, with polling behind it. A lost notification costs only delay."""

import os
import selectors
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from hashlib import sha256

import psycopg

from orchestrator.clock import steady
from orchestrator.errors import OrchestratorError
from orchestrator.store.connection import Topic
from orchestrator.store.postgres.pipeline import Pipeline, Selector

NOTIFY = b"SELECT 1 FROM pg_notify($1, $2)"

# How often the epoch rises by itself: while we hear all that we want to, and while we do not.
SAFETY_POLL_S = 0.25
DEAF_POLL_S = 0.05
# The connection is kept this long for the next who waits.
_LINGER_S = 10.0
_RETRY_S = 0.25
_CHECK_S = 5.0

# Gives a connection and its schema, or None behind a pooler, where `LISTEN` would not stay ours.
Dial = Callable[[], tuple[Pipeline, str] | None]


@lru_cache(maxsize=256)
def channel(schema: str, topic: Topic) -> str:
    return f"orchestrator_{topic}_{sha256(schema.encode()).hexdigest()[:12]}"


class Listener:
    def __init__(self, dial: Dial) -> None:
        # Goes with our own notifications, so that we can pass over them.
        self.sender = os.urandom(8).hex().encode()
        self._dial = dial
        self._lock = threading.Lock()
        self._epoch = 0
        self._rose_at = 0.0
        self._wakes: list[Callable[[], None]] = []
        self._wanted: Counter[Topic] = Counter()
        self._heard: set[Topic] = set()
        self._pooled = False
        # Our end of a pair whose other end the thread waits on. Closing it ends the thread.
        self._bell: socket.socket | None = None

    @property
    def epoch(self) -> int:
        hears = self._heard.issuperset(self._wanted)
        if steady() - self._rose_at >= (SAFETY_POLL_S if hears else DEAF_POLL_S):
            self._rise()
        return self._epoch

    @contextmanager
    def listening(self, topics: Iterable[Topic], wake: Callable[[], None]) -> Iterator[None]:
        wanted = Counter(topics)
        with self._lock:
            self._wakes = [*self._wakes, wake]
            self._wanted = self._wanted + wanted
            if self._bell is None and not self._pooled:
                self._bell, far = socket.socketpair()
                self._bell.setblocking(False)
                name = "orchestrator-listener"
                threading.Thread(target=self._serve, args=(self._bell, far), name=name, daemon=True).start()
            elif self._bell is not None and not self._heard.issuperset(wanted):
                with suppress(BlockingIOError):
                    self._bell.send(b"!")
        try:
            yield
        finally:
            with self._lock:
                self._wakes = [each for each in self._wakes if each is not wake]
                self._wanted = self._wanted - wanted

    def close(self) -> None:
        with self._lock:
            if self._bell is not None:
                self._bell.close()
            self._bell, self._heard = None, set()

    def _rise(self) -> None:
        with self._lock:
            self._epoch, self._rose_at = self._epoch + 1, steady()

    def _serve(self, bell: socket.socket, far: socket.socket) -> None:
        with far, closing(Selector()) as selector:
            selector.register(far, selectors.EVENT_READ)
            while self._is_needed(bell):
                # Whoever uses the database meets these errors too, and reports them.
                with suppress(psycopg.Error, OrchestratorError):
                    if (dialled := self._dial()) is None:
                        self._pooled = True
                    else:
                        with closing(dialled[0]):
                            self._listen(*dialled, bell, far)
                if selector.select(_RETRY_S):
                    far.recv(1024)

    def _is_needed(self, bell: socket.socket) -> bool:
        with self._lock:
            if self._bell is bell and (self._pooled or not self._wanted):
                bell.close()
                self._bell, self._heard = None, set()
            return self._bell is bell

    def _listen(self, wire: Pipeline, schema: str, bell: socket.socket, far: socket.socket) -> None:
        heard = self._heard = set[Topic]()
        pgconn, needed_at, asked_at = wire.raw.pgconn, steady(), steady()
        with closing(Selector()) as selector:
            selector.register(far, selectors.EVENT_READ)
            selector.register(pgconn.socket, selectors.EVENT_READ)
            try:
                while self._bell is bell and steady() - needed_at < _LINGER_S:
                    # What was said before we listened must be looked for.
                    news = bool(unheard := self._wanted.keys() - heard)
                    # Listening again changes nothing, but shows whether the server still answers.
                    for topic in unheard or ([*heard] if steady() - asked_at >= _CHECK_S else ()):
                        wire.ask(f"LISTEN {channel(schema, topic)}".encode())
                        heard.add(topic)
                        asked_at = steady()
                    pgconn.consume_input()
                    while notice := pgconn.notifies():
                        news |= notice.extra != self.sender
                    if news:
                        self._rise()
                        for wake in self._wakes:
                            wake()
                    if any(key.fileobj is far for key, _ in selector.select(_CHECK_S)):
                        far.recv(1024)
                    needed_at = steady() if self._wanted else needed_at
            finally:
                heard.clear()
