"""This module notes which streams have the text of an answer, so that the next one begins a paragraph."""

import threading

SEPARATOR = "\n\n"


class Texts:
    """`Texts` holds the recorded calls that have written to streams, in a graph's invocation or in a node.

    What a node's calls have written is noted in the `outer` ones too.
    """

    def __init__(self, outer: "Texts | None" = None) -> None:
        self._outer, self._lock = outer, threading.Lock()
        self._written: set[tuple[str, str]] = set()

    @property
    def streams(self) -> list[str]:
        with self._lock:
            return sorted({stream for _, stream in self._written})

    def add(self, call: str, stream: str) -> bool:
        """Notes that a call has written to a stream. Returns whether the invocation had text there before."""
        with self._lock:
            has_text = any(each == stream for _, each in self._written)
            self._written.add((call, stream))
        return has_text if self._outer is None else self._outer.add(call, stream)

    def remove(self, call: str) -> None:
        """Forgets a call whose chunks are retracted."""
        with self._lock:
            self._written = {each for each in self._written if each[0] != call}
        if self._outer is not None:
            self._outer.remove(call)
