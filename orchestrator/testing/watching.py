"""Counts the effects of a scenario that show without a `check`: in the steps' own data, and sent away."""

import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from orchestrator.testing.faults import without_ids
from orchestrator.testing.reachable import MAX_OBJECTS, parts_of, reachable

# A number this large is a time or an id, and counts nothing.
_TIMESTAMP = 10**9
# The other methods are idempotent by their definition.
_REQUEST = re.compile(rb"(POST|PATCH) ([^ ?]*)\S* HTTP/")
_KEY_HEADER = re.compile(rb"idempotency[-_]?key: *(\S+)", re.IGNORECASE)

_watches: list["Watch"] = []


class Watch:
    """`roots` are the user's functions and deps, by name. `effects` has how often each thing was done."""

    def __init__(self, roots: Iterable[tuple[str, object]], keys: set[str]) -> None:
        self.effects = defaultdict[str, float](int)
        # What carries one of these idempotency keys is safe to repeat, so it is not counted.
        self._keys = keys
        self._roots = list(roots)
        self._requests: list[tuple[str, bytearray]] = []
        self._latest: dict[object, bytearray] = {}

    @contextmanager
    def counting(self) -> Iterator[None]:
        _listen()
        before = self._sizes()
        _watches.append(self)
        try:
            yield
        finally:
            _watches.remove(self)
        grown = ((what, size - before.get(what, 0)) for what, size in self._sizes().items())
        for what, count in (*grown, *self._sent()):
            self.effects[without_ids(what)] += count

    def hear(self, event: str, connection: Any, data: Any) -> None:
        if event == "smtplib.send":
            if data in (b"data\r\n", b"DATA\r\n"):
                self._requests.append(("the number of mails sent", bytearray()))
        elif not isinstance(data, bytes):
            return
        elif request := _REQUEST.match(data):
            method, path = (each.decode("latin-1") for each in request.groups())
            self._latest[connection] = sent = bytearray(data)
            self._requests.append((f"the number of {method} requests to {path}", sent))
        elif connection in self._latest:
            self._latest.pop(connection).extend(data)

    def _sent(self) -> list[tuple[str, float]]:
        distinct = {
            (what, header[1] if (header := _KEY_HEADER.search(bytes(data))) else number)
            for number, (what, data) in enumerate(self._requests)
            if not any(key.encode() in data for key in self._keys)
        }
        return [(what, 1) for what, _ in distinct]

    def _sizes(self) -> dict[str, float]:
        sizes: dict[str, float] = {}
        for name, value in reachable(self._roots):
            if type(value) in (int, float) and abs(value) < _TIMESTAMP:
                sizes.setdefault(f"the change in `{name}`", value)
            elif issubclass(type(value), list | deque | set | dict):
                sizes.setdefault(f"the growth of `{name}`", self._length(value))
        return sizes

    def _length(self, items: Any) -> int:
        if isinstance(items, set | dict) or not self._keys:
            return len(items)
        return len(items) - sum(map(self._has_key, list(items)[-MAX_OBJECTS:]))

    def _has_key(self, value: object, depth: int = 0) -> bool:
        if type(value) is str:
            return any(key in value for key in self._keys)
        parts = enumerate(value) if type(value) in (tuple, list) else parts_of("", value)  # type: ignore[arg-type]
        return depth < 3 and any(self._has_key(each, depth + 1) for _, each in parts)


@cache
def _listen() -> None:
    """An audit hook cannot be removed, so there is one for all proofs."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _watches and event in ("http.client.send", "smtplib.send"):
            _watches[-1].hear(event, *arguments)

    sys.addaudithook(hook)
