"""Reads JSON and JSON Lines."""

import json
import math
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from orchestrator.errors import InvalidInput, LimitExceeded
from orchestrator.limits import MAX_DEPTH

USE_EACH = " For one run each, use --each."
_MAX_COUNTED = 1_000
_SPACE = re.compile(r"\s*")


def one(text: str, source: str) -> Any:
    values = list(islice(_values(text, source), _MAX_COUNTED + 1))
    if len(values) != 1:
        count = f"more than {_MAX_COUNTED:,}" if len(values) > _MAX_COUNTED else len(values)
        raise InvalidInput(
            f"{source} must hold one JSON value, but holds {count}.{USE_EACH if values else ''}"
        )
    return values[0][1]


def many(text: str, source: str, *, lines: bool) -> Iterator[tuple[int | None, Any]]:
    """A list's items, or else each value in turn, with its line."""
    first = list(islice(rest := _values(text, source), 2))
    if len(first) == 1 and isinstance(first[0][1], list) and not lines:
        return ((None, item) for item in first[0][1])
    return chain(first, rest)


def _values(text: str, source: str) -> Iterator[tuple[int, Any]]:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=_number)
    line, counted, end = 1, 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
            # Or `007` would be three values, and `2026-03-01` five.
            if text[end - 1] not in "]}" and text[end : end + 1].strip():
                raise json.JSONDecodeError("Extra data", text, end)
        except json.JSONDecodeError as error:
            raise InvalidInput(
                f"{source} is not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}."
            ) from None
        except RecursionError:
            raise LimitExceeded(f"{source} is nested more than {MAX_DEPTH} levels deep.") from None
        except ValueError as error:
            raise InvalidInput(f"{source}, in the value that begins on line {line}: {error}.") from None
        yield line, value


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"field {key!r} appears twice")
        found[key] = value
    return found


def _number(text: str) -> float:
    number, digits = float(text), text.lower().partition("e")[0].replace(".", "").strip("-0")
    # Programs print a float with up to 17 digits. With more, it was meant to be exact.
    if len(digits) > 17:
        raise ValueError(f"{text} has more digits than a float keeps; put it in quotes")
    if math.isinf(number) or (digits and not number):
        raise ValueError(f"{text} is too {'large' if number else 'small'} for a float; put it in quotes")
    return number
