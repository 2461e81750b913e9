"""This module holds the documented limits, and checks the names, numbers and lists that callers pass.

Each check returns the value in the form to store, and takes `what`, the words that name the value in an
error.
"""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from itertools import islice
from typing import Any, TypeVar
from uuid import UUID

from orchestrator.errors import (
    DefinitionError,
    InvalidInput,
    LimitExceeded,
    OrchestratorError,
    did_you_mean,
    short_repr,
)
from orchestrator.redaction import cut

T = TypeVar("T")
# A label's value is stored as text.
LabelValue = str | float | datetime

DEFAULT_VALUE_BYTES = 4 * 1024 * 1024
# A value is escaped again on its way to PostgreSQL, which accepts no message of a gigabyte or more.
MAX_VALUE_BYTES = 128 * 1024 * 1024
DEFAULT_RESULT_BYTES = 64 * 1024 * 1024
# A larger result is stored as a file (an artifact), and not in the event.
INLINE_RESULT_BYTES = 256 * 1024
MAX_SNAPSHOT_BYTES = 64 * 1024 * 1024
# The longest line of an export file. The largest event stays under it, even when escaped.
MAX_LINE_CHARS = 1024 * 1024 * 1024
# The longest first line of an export file, and the most blank text before any other line.
MAX_HEADER_CHARS = 1024 * 1024
MAX_EACH_FILE_BYTES = 64 * 1024 * 1024
MAX_EACH_FILE_PARTS = 5_000_000
# An input file may be this many times the size of its value, since it may be indented or in UTF-16.
MAX_FILE_TO_VALUE = 4
MAX_POLICY_CHARS = 1_000_000
MAX_DEPTH = 100
MAX_NAME_CHARS = 512
# Less than `MAX_NAME_CHARS`, because the id of a scheduled run is the schedule's name plus a time.
MAX_SCHEDULE_CHARS = 480
# The limit for names that are indexed together. PostgreSQL allows about 2,700 bytes in an index entry.
MAX_KEY_BYTES = 2_400
# The limits of `start_many` and `--each`, whose runs are held in memory and stored in one transaction.
MAX_STARTS = 1_000_000
MAX_STARTS_BYTES = 256 * 1024 * 1024
MAX_RESOLVED = 1_000_000
# The limit for any list that a caller gives, unless that list has a lower limit of its own.
MAX_LISTED = 100_000
MAX_STEPS = 10_000
MAX_ITEMS = 1_000_000
MAX_ITEMS_BYTES = 512 * 1024 * 1024
MAX_CHILD_DEPTH = 32
MAX_CHILDREN = 100_000
# The most calls of steps that a run may make between its start, or one `continue_as_new`, and the next.
MAX_CALLS = 50_000
MAX_BUFFERED_SIGNALS = 10_000
# After `continue_as_new`, a run still recognises the ids of this many of its latest signals.
MAX_KEPT_SIGNAL_IDS = 1_000
# `continue_as_new` keeps an undone call whose code may still be running, if it was undone this recently.
MAX_KEPT_CALL_AGE_S = 3_600
# The names of a `select`'s signals share one entry of a database index.
MAX_SELECTED_SIGNALS = 32
MAX_PUBLISHED = 1_000
MAX_CHUNK_BYTES = 1024 * 1024
# The limits of one output stream, and the most streams of one run. `continue_as_new` begins the count again.
MAX_STREAM_CHUNKS = 1_000_000
MAX_STREAM_BYTES = 32 * 1024 * 1024
MAX_STREAMS = 100
MAX_STREAM_LINK_S = 24 * 3_600
MAX_QUESTION_CHARS = 4_000
# The most things, such as "tokens", that a budget may limit, or that a run and its descendants may spend.
MAX_SPENT_NAMES = 64
MAX_AMOUNT = 10**15
# An entity's name and key share one entry of a database index.
MAX_ENTITY_NAME_CHARS = 64
MAX_EMITTED = 10_000
MAX_LABELS = 64
_MAX_LABEL_NUMBER = 1e100
MAX_TAGS = 256
MAX_TOKEN_NAME_CHARS = 64
# The most names in each of an access token's lists.
MAX_TOKEN_NAMES = 100
MAX_FACTS_TOGETHER = 256
# The most voters, members, authorities or bids in one decision, and the most claims on one marker.
MAX_PARTIES = 1_000
MAX_PROPOSALS = 100
MAX_TERMS = 10
MAX_OFFERS = 64
# Every command on a decision reads all its events, so a vote, bid or proposal must stay small.
MAX_CHOICE_BYTES = 16 * 1024
MAX_TRIGGER_DEPTH = 10_000
MAX_PRIORITY = 1_000_000
MAX_CONCURRENCY = 10_000
MAX_PROCESSES = 256
# The most long polls and event streams that one HTTP server keeps open, and the longest poll in seconds.
MAX_WAITERS = 2_000
MAX_WAIT_S = 120
MAX_PAGE = 1_000_000
MAX_COUNT = 2**31 - 1
MAX_POSITION = 2**63 - 1
MAX_MESSAGE_CHARS = 4_000
MAX_TRACEBACK_CHARS = 16_000


def value_bytes(given: int | None, name: str, default: int) -> int:
    """Returns a size limit: `given`, or else the environment's `ORCHESTRATOR_<NAME>`, or else `default`."""
    if given is not None:
        return check_int(given, name, 1, MAX_VALUE_BYTES)
    variable = f"ORCHESTRATOR_{name.upper()}"
    text = os.environ.get(variable, "").strip() or str(default)
    return check_int(int(text) if text.isdecimal() else text, variable, 1, MAX_VALUE_BYTES)


def check_int(
    value: object, what: str, low: int, high: int, error: type[OrchestratorError] = InvalidInput
) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not low <= value <= high:
        raise error(f"{what} must be a whole number from {low:,} to {high:,}, not {short_repr(value)}.")
    return int(value)


def check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise LimitExceeded(f"There are {count:,} {what}; the limit is {most:,}.")


def bounded(
    given: Iterable[T], what: str, most: int = MAX_LISTED, error: type[OrchestratorError] | None = None
) -> Iterator[T]:
    """Yields a caller's items, and raises if there are more than `most`, since the iterable may never end."""
    rest = iter(given)
    yield from islice(rest, most)
    for _ in rest:
        raise (error or LimitExceeded)(f"{what}: there are more than {most:,}, which is the limit.")


def check_expected_version(version: int | None) -> int | None:
    """Checks the version number that a caller passes for optimistic concurrency, which may be None."""
    return None if version is None else check_int(version, "expected_version", 0, MAX_COUNT)


def check_choice(
    value: Any, what: str, choices: Sequence[str], error: type[OrchestratorError] = InvalidInput
) -> Any:
    if not isinstance(value, str) or value not in choices:
        *others, last = map(repr, choices)
        listed = f"{', '.join(others)} or {last}" if others else last
        raise error(f"{what} must be {listed}, not {short_repr(value)}.{did_you_mean(value, choices)}")
    return choices[choices.index(value)]


def check_text(value: object, what: str) -> str:
    """Checks free text, such as a reason for a cancel, and shortens it if it is too long to store."""
    if not isinstance(value, str):
        raise InvalidInput(f"{what} must be text, not {type(value).__name__}.")
    return storable(value)


def check_name(
    value: object, what: str, error: type[OrchestratorError] | None = None, *, empty: bool = False
) -> str:
    """Checks an id or a name, which may be any short text that both SQLite and PostgreSQL can store."""
    invalid = error or InvalidInput
    if not isinstance(value, str):
        raise invalid(f"{what} must be text, not {type(value).__name__}.")
    if not value and not empty:
        raise invalid(f"{what} is empty.")
    if len(value) > MAX_NAME_CHARS:
        raise (error or LimitExceeded)(
            f"{what} has {len(value):,} characters; the limit is {MAX_NAME_CHARS}."
        )
    if "\0" in value:
        raise invalid(f"{what} holds a NUL character, which cannot be stored: {value!r}.")
    if not is_unicode(value):
        raise invalid(f"{what} holds a lone surrogate, which cannot be stored: {value!r}.")
    # Convert to a plain `str`, or a member of a `(str, Enum)` class would be formatted as its name.
    return str.__str__(value)


def check_names(given: object, what: str, error: type[OrchestratorError] | None = None) -> list[str]:
    """Checks a list of names. A single string counts as a list of one name."""
    listed = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    return [check_name(name, what, error) for name in bounded(listed, what, error=error)]


def check_list_of(given: object, kind: type[T], keyword: str) -> list[T]:
    """Checks that an argument of `Orchestrator`, such as `queues=`, is a list of objects of one class."""
    items = given if isinstance(given, Iterable) and not isinstance(given, str) else [None]
    listed = list(bounded(items, f"{keyword}=", error=DefinitionError))
    found = [each for each in listed if isinstance(each, kind)]
    if len(found) != len(listed):
        raise DefinitionError(f"{keyword}= takes a list of {kind.__name__} objects, not {short_repr(given)}.")
    return found


def check_key_or_affinity(value: object, what: str) -> str | None:
    """Checks a task's fairness key or worker affinity, and returns it as text.

    None and empty text both give None.
    """
    if isinstance(value, bool) or not isinstance(value, str | int | UUID | None):
        raise InvalidInput(f"{what} must be text, a whole number or a UUID, not {type(value).__name__}.")
    text = value if isinstance(value, str) else "" if value is None else str(value)
    return check_name(text, what, empty=True) or None


def check_labels(labels: object) -> dict[str, str]:
    if labels is None:
        return {}
    if not isinstance(labels, Mapping):
        raise InvalidInput(f"labels must be a mapping of text to text, not {type(labels).__name__}.")
    check_count(len(labels), MAX_LABELS, "labels")
    checked = {
        check_name(key, "A label's name"): check_name(_label_text(value, key), f"Label {key!r}", empty=True)
        for key, value in labels.items()
    }
    for key, value in checked.items():
        check_index_entry(key + value, f"The name and value of label {key!r}")
    return checked


def _label_text(value: object, key: object) -> object:
    """Returns a number or a time as the text that a label stores. Equal values give one text."""
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise InvalidInput(f"Label {key!r} is a time without a time zone.")
        return value.astimezone(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InvalidInput(f"Label {key!r} must be text, a number or a time, not {type(value).__name__}.")
    if isinstance(value, str):
        return value
    if not abs(value) < _MAX_LABEL_NUMBER:
        raise InvalidInput(f"Label {key!r} must be a finite number below 1e100, not {short_repr(value)}.")
    return str(int(value)) if value == int(value) else repr(float(value))


def check_index_entry(together: str, what: str) -> None:
    """Checks that several names fit in one entry of a database index. `together` is their concatenation."""
    if (size := len(together.encode())) > MAX_KEY_BYTES:
        raise LimitExceeded(f"{what} take {size:,} bytes together; the limit is {MAX_KEY_BYTES:,}.")


def is_unicode(text: str) -> bool:
    """Returns False for text with a lone surrogate, which UTF-8 cannot encode."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def storable(text: str, limit: int = MAX_MESSAGE_CHARS) -> str:
    """Makes any text, such as an error message, fit to store.

    It escapes lone surrogates, and cuts out the middle of a text that is longer than `limit`.
    """
    return cut(text, limit).encode(errors="backslashreplace").decode()


def check_amounts(amounts: object, what: str) -> dict[str, int | float]:
    """Checks a budget or some spending, which maps names such as "tokens" to numbers that are at least 0."""
    if not isinstance(amounts, Mapping):
        raise InvalidInput(f'{what} must be a dict such as {{"tokens": 1000}}, not {short_repr(amounts)}.')
    check_count(len(amounts), MAX_SPENT_NAMES, f"names in {what.lower()}")
    checked = {}
    for name, given in amounts.items():
        amount = float(given) if isinstance(given, Decimal) and given.is_finite() else given
        if isinstance(amount, bool) or not isinstance(amount, int | float) or not 0 <= amount <= MAX_AMOUNT:
            raise InvalidInput(
                f"{what} for {short_repr(name)} must be a number from 0 to {MAX_AMOUNT:,}, "
                f"not {short_repr(given)}."
            )
        checked[check_name(name, f"A name in {what.lower()}")] = amount
    return checked


def check_budget(budget: object) -> dict[str, int | float] | None:
    """Checks a run's `budget=`, and returns None if it limits nothing."""
    checked = {} if budget is None else check_amounts(budget, "The budget")
    for name in checked:
        # The agent integrations spend under these two names, so a misspelt one would limit nothing.
        if (meant := name.lower().removesuffix("s") + "s") in ("tokens", "requests") and meant != name:
            raise InvalidInput(f"The budget has the name {name!r}. Did you mean {meant!r}?")
    return checked or None
