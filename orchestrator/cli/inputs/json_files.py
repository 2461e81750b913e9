"""This module parses JSON and JSON Lines, and rejects what Python's `json` module would change silently.

That is a field that appears twice in an object, and a number that a float cannot hold.
"""

import json
import math
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from orchestrator.errors import InvalidInput, LimitExceeded
from orchestrator.limits import MAX_DEPTH

USE_EACH = " For one run each, use --each."
# An error about too many values counts them only up to this number.
_MAX_COUNTED = 1_000
_SPACE = re.compile(r"\s*")


def parse_one(text: str, source: str) -> Any:
    """Returns the only JSON value in a text. `source` names the text in an error."""
    values = list(islice(_parse_values(text, source), _MAX_COUNTED + 1))
    if len(values) != 1:
        count = f"more than {_MAX_COUNTED:,}" if len(values) > _MAX_COUNTED else len(values)
        raise InvalidInput(
            f"{source} must hold one JSON value, but holds {count}.{USE_EACH if values else ''}"
        )
    return values[0][1]


def parse_many(text: str, source: str, *, lines: bool) -> Iterator[tuple[int | None, Any]]:
    """Yields each JSON value in a text, with its line number.

    If the text is a single list, it yields the list's items instead, without line numbers. Set `lines` to
    prevent that for a JSON Lines file.
    """
    first = list(islice(rest := _parse_values(text, source), 2))
    if len(first) == 1 and isinstance(first[0][1], list) and not lines:
        return ((None, item) for item in first[0][1])
    return chain(first, rest)


def _parse_values(text: str, source: str) -> Iterator[tuple[int, Any]]:
    """Yields each JSON value in a text, with the number of the line that it starts on."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    decoder = json.JSONDecoder(object_pairs_hook=_object_without_duplicates, parse_float=_exact_float)
    line, counted, end = 1, 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
            # Without this check, `007` would be three values, and `2026-03-01` five.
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


def _object_without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"field {key!r} appears twice")
        found[key] = value
    return found


def _exact_float(text: str) -> float:
    number, digits = float(text), text.lower().partition("e")[0].replace(".", "").strip("-0")
    # Programs print a float with up to 17 digits. A number with more digits was meant to be exact.
    if len(digits) > 17:
        raise ValueError(f"{text} has more digits than a float keeps; put it in quotes")
    if math.isinf(number) or (digits and not number):
        raise ValueError(f"{text} is too {'large' if number else 'small'} for a float; put it in quotes")
    return number
