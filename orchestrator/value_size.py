"""This module estimates how large a value's JSON or `repr` would be, without producing that text.

Producing it could exhaust memory. Forty lists that each hold the next list twice take little memory, but
their text would be terabytes long.
"""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, NoReturn

# This is far deeper than a value that can be stored, and well within Python's recursion limit.
_MAX_DEPTH = 250
# A smaller part is measured again each time that it appears, which is quicker than caching its size.
_REMEMBERED_BYTES = 256
# Marks a part that is being measured. Meeting it again means that the value contains itself.
_OPEN = -1, None
# A larger value is not printed in an error message, because that would take too long.
_MAX_PRINTED_BYTES = 4 * 1024 * 1024
# Ordinary data repeats shared parts, so its text may be up to this many times its size in memory.
_MAX_GROWTH = 100
_REFERENCE_BYTES = 8
_MAX_CYCLE_BYTES = 100_000


class TooDeep(Exception):
    """The value contains itself, or is nested too deeply to measure."""


class SizeEstimator:
    """A `SizeEstimator` computes a lower bound on the size of a value's JSON, in bytes.

    The time that it takes grows with the number of distinct nested objects, however often each is referred
    to. It stops early once the size is over `most`. Each nested object counts `overhead` extra bytes.
    """

    __slots__ = ("_known", "_most", "_step", "has_iterator")

    def __init__(self, most: int, overhead: int = 0) -> None:
        self.has_iterator = False
        self._most = most
        self._step = 2 + overhead
        # Sizes by `id`. The part itself is kept too, so that Python cannot reuse its id.
        self._known: dict[int, tuple[int, object]] = {}

    def of(self, value: object) -> int:
        """Returns a lower bound on the size of the value's JSON, in bytes.

        Raises `TooDeep` if the value contains itself or is nested too deeply.
        """
        try:
            return self._sum((value,), 0) - 2
        except RecursionError:
            raise TooDeep from None
        finally:
            self._known.clear()

    def _sum(self, parts: Iterable[Any], depth: int) -> int:
        total, step, most = 0, self._step, self._most
        for part in parts:
            kind = type(part)
            if kind is str:
                total += step + len(part)
            elif kind is int:
                total += step + (part.bit_length() >> 2)
            elif part is None or kind is float or kind is bool:
                total += step + 2
            elif (total := total + step + self._of_other(part, depth + 1)) > most:
                break
        return total

    def _of_other(self, part: object, depth: int) -> int:
        if (known := self._known.get(key := id(part))) is _OPEN or depth > _MAX_DEPTH:
            raise TooDeep
        if known is not None:
            return known[0]
        if (read := _parts_getter(type(part))) is None:  # type: ignore[arg-type]
            self.has_iterator |= isinstance(part, Iterator)
            return _of_leaf(part)
        self._known[key] = _OPEN
        size = self._sum(read(part), depth)
        if size < _REMEMBERED_BYTES:
            del self._known[key]
        else:
            self._known[key] = size, part
        return size


@lru_cache(maxsize=1_024)
def _parts_getter(kind: type) -> Callable[[Any], Iterable[Any]] | None:
    """Returns a function that lists the items or fields of a value of this type, or None for a scalar."""
    if issubclass(kind, Mapping):
        return lambda value: chain(value, value.values())
    if issubclass(kind, list | tuple | set | frozenset | deque | MappingView):
        return iter
    if names := list(getattr(kind, "__dataclass_fields__", ())):
        return lambda value: [getattr(value, name, None) for name in names]
    if (fields := getattr(kind, "__pydantic_fields__", None)) is not None:
        names = [name for name, field in fields.items() if not field.exclude]
        return lambda value: [
            *map(vars(value).get, names),
            *(getattr(value, "__pydantic_extra__", None) or {}).values(),
        ]
    return attrgetter("args") if issubclass(kind, BaseException) else None


class _NotSmallAndPlain(Exception):
    """This exception stops `is_small_and_plain` when a value is too large or is not of built-in types."""


class _ByteCounter:
    """This file object discards what is written to it, and raises after `left` bytes."""

    __slots__ = ("left",)

    def __init__(self, left: int) -> None:
        self.left = left

    def write(self, data: Any) -> None:
        self.left -= len(data)
        if self.left < 0:
            raise _NotSmallAndPlain


class _PlainPickler(pickle.Pickler):
    """This pickler raises at the first object that is not of a built-in type."""

    def reducer_override(self, _: object) -> NoReturn:
        """Aborts the pickling at an object that is not of a built-in type, before any of its code can run."""
        raise _NotSmallAndPlain


def is_small_and_plain(value: object, most: int) -> bool:
    """Returns whether the value is a dict or list of built-in types, of at most about `most` bytes.

    This is several times quicker than `SizeEstimator`, because pickle walks the value in C. The pickled bytes
    are discarded.
    """
    if type(value) is not dict and type(value) is not list:
        return False
    pickler = _PlainPickler(_ByteCounter(most), 4)
    # In fast mode, pickle writes a shared part each time that it appears, as JSON does.
    pickler.fast = True
    try:
        pickler.dump(value)
    except (_NotSmallAndPlain, ValueError, RecursionError):
        return False
    return True


def has_huge_repr(value: object) -> bool:
    """Returns whether shared references would make a value's `repr` far larger than the value in memory."""
    if is_printable(value):
        return False
    held = _in_memory(value)
    try:
        return SizeEstimator(most := _MAX_PRINTED_BYTES + _MAX_GROWTH * held).of(value) > most
    except TooDeep:
        return not _is_small_cycle(value, _MAX_CYCLE_BYTES + 2 * held)


def _in_memory(value: object) -> int:
    """Returns a rough count of a value's bytes in memory, with each shared part counted once."""
    total, pending, seen = 0, [value], dict[int, object]()
    while pending:
        total += _REFERENCE_BYTES
        if id(part := pending.pop()) not in seen:
            seen[id(part)] = part
            if (read := _parts_getter(type(part))) is None:  # type: ignore[arg-type]
                total += _of_leaf(part)
            else:
                pending += read(part)
    return total


def is_printable(value: object, most: int = _MAX_PRINTED_BYTES) -> bool:
    """Returns whether a value's `repr` would be at most about `most` bytes. The value may contain itself."""
    try:
        return SizeEstimator(most).of(value) <= most
    except TooDeep:
        return _is_small_cycle(value, min(most, _MAX_CYCLE_BYTES))


def _is_small_cycle(value: Any, most: int) -> bool:
    """Returns whether the `repr` of a value that contains itself would be at most about `most` bytes.

    As in `repr`, each nested object is counted once for every path that leads to it.
    """
    left = most
    pending: list[tuple[object, tuple[int, ...]]] = [(value, ())]
    while pending and left > 0:
        part, path = pending.pop()
        left -= 2 + _of_leaf(part)
        if id(part) not in path and (read := _parts_getter(type(part))) is not None:  # type: ignore[arg-type]
            if len(path := (*path, id(part))) > _MAX_DEPTH:
                return False
            pending += ((each, path) for each, _ in zip(read(part), range(left), strict=False))
    return left > 0


def _of_leaf(value: object) -> int:
    if isinstance(value, range):
        return 2 * max((value.stop - value.start) // value.step, 0)
    return len(value) if isinstance(value, str | bytes | bytearray) else 0
