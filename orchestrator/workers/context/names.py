"""Names for the calls and answers that a step does not name: a stem, and a number."""

import threading
from collections import Counter


class Names:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._taken: set[str] = set()
        self._lock = threading.Lock()

    def peek(self, stem: str) -> str:
        with self._lock:
            return f"{stem} {self._lowest(stem)}"

    def take(self, stem: str, wanted: int | None = None) -> str:
        """With the number that is `wanted` if that is free, and otherwise with the lowest."""
        with self._lock:
            is_free = wanted is not None and f"{stem} {wanted}" not in self._taken
            self._taken.add(name := f"{stem} {wanted if is_free else self._lowest(stem)}")
        return name

    def give_back(self, name: str) -> None:
        with self._lock:
            self._taken.discard(name)
            del self._counts[name.rpartition(" ")[0]]

    def _lowest(self, stem: str) -> int:
        while f"{stem} {self._counts[stem] + 1}" in self._taken:
            self._counts[stem] += 1
        return self._counts[stem] + 1
