"""This module finds the field that keeps a value from being stored or read, and words the error.

A message never quotes a value, because the value may be secret.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, ValidationError
from pydantic_core import to_json

from orchestrator.errors import InvalidInput, LimitExceeded, OrchestratorError
from orchestrator.limits import MAX_DEPTH, is_unicode
from orchestrator.saga import codec_metadata

Path = tuple[Any, ...]

# The types of pydantic's errors for a key that a model or a dataclass does not have.
UNKNOWN_FIELD = "extra_forbidden", "unexpected_keyword_argument"
# A triggered run gets a whole `Fact` as input, and its input type may leave out some of these fields.
_FACT_FIELDS = {"key", "value", "version", "at", "by", "run_id"}

_MAX_LISTED = 5
# pydantic writes a longer number, but does not read it.
_MAX_INT = 10**4_299


def describe(error: Exception, what: str) -> str:
    """Returns the message for a value that could not be validated or serialised."""
    if not isinstance(error, ValidationError):
        return f"{what} cannot be stored as JSON: {error}."
    problems = [f"{_place(tuple(each['loc']))}: {each['msg']}" for each in error.errors()[:_MAX_LISTED]]
    more = f"; and {error.error_count() - _MAX_LISTED} more" if error.error_count() > _MAX_LISTED else ""
    return f"{what} does not fit its type: {'; '.join(problems)}{more}."


def describe_unreadable(error: Exception, what: str) -> str:
    """Returns the message for a stored value that could not be decoded."""
    if isinstance(error, ValidationError):
        return describe(error, what)
    return f"{what} cannot be read: {error}."


def missing(stored: Any, written: Any, path: Path = ()) -> Iterator[Path]:
    """Yields the paths of the keys that the JSON value `stored` has and `written` lacks.

    `written` is the result of decoding `stored` and serialising it again, so those keys were lost in
    decoding.
    """
    if type(stored) is type(written) is list and len(stored) == len(written):
        for index, part in enumerate(stored):
            yield from missing(part, written[index], (*path, index))
    elif type(stored) is type(written) is dict:
        # An unset field may be dropped, unless the type has a new field, which may be the same one renamed.
        spare = {
            codec_metadata.UNSET,
            *(codec_metadata.unset_in(stored) if written.keys() <= stored.keys() else ()),
        }
        if not path and stored.keys() == _FACT_FIELDS:
            spare = _FACT_FIELDS
        for key, part in stored.items():
            if key in written:
                yield from missing(part, written[key], (*path, key))
            elif key not in spare:
                yield (*path, key)


def dropped_fields_error(paths: list[Path], what: str) -> InvalidInput:
    """Returns the error for a stored value that has fields which its type no longer has."""
    more = f" and {len(paths) - _MAX_LISTED:,} more" if len(paths) > _MAX_LISTED else ""
    return InvalidInput(
        f"{what} does not fit its type, which would drop {', '.join(map(_place, paths[:_MAX_LISTED]))}"
        f"{more}. Put the field back, or give its old name as the validation_alias of the new one."
    )


def too_large(what: str, size: str, max_bytes: int, setting: str) -> LimitExceeded:
    return LimitExceeded(
        f"{what} is {size} bytes as JSON; the limit is {max_bytes:,}. "
        f"Store it elsewhere and pass a reference, or raise {setting}."
    )


def equal(value: Any, back: Any, *, unset: bool = True) -> bool:
    """Returns whether a value equals `back`, its copy after a round trip through JSON.

    If `unset` is false, the fields that both models leave at their defaults are ignored.
    """
    try:
        if value == back:
            return True
    except (ValueError, TypeError, ArithmeticError):
        return False
    if isinstance(value, datetime) and isinstance(back, datetime):
        # In the repeated hour at a clock change, times with different tzinfo objects never compare equal.
        return value.isoformat() == back.isoformat()
    ours, theirs = _children(value), _children(back)
    if type(value) is not type(back) or ours is None or theirs is None or ours.keys() != theirs.keys():
        return False
    if isinstance(value, BaseModel) and not unset:
        ours = {key: ours[key] for key in (value.model_fields_set | back.model_fields_set) & ours.keys()}
    return all(equal(part, theirs[key], unset=unset) for key, part in ours.items())


def find_unstorable(value: Any, what: str) -> OrchestratorError | None:
    """Returns an error for the first part of a value that JSON cannot represent, or None if there is none."""
    pending: list[tuple[Path, Any]] = [((), value)]
    # A shared part is searched once at each depth.
    seen: dict[tuple[int, int], Any] = {}
    while pending:
        path, part = pending.pop()
        if (id(part), len(path)) in seen:
            continue
        children = _children(part)
        if children is not None:
            seen[id(part), len(path)] = part
            if len(path) >= MAX_DEPTH:
                return too_deep(what)
            for key, child in reversed(children.items()):
                pending += [((*path, key), child), ((*path, key), key)]
        elif problem := _problem(part):
            return InvalidInput(f"{what} cannot be stored: {_place(path)} {problem}.")
    return None


def difference(value: Any, back: Any, what: str) -> InvalidInput:
    """Returns an error that names the innermost part of a value that a round trip through JSON has changed.

    `back` is the value after that round trip.
    """
    path: Path = ()
    while type(value) is type(back):
        ours, theirs = _children(value), _children(back)
        if ours is None or theirs is None:
            break
        changed = [key for key in ours if key not in theirs or not equal(ours[key], theirs[key])]
        if not changed:
            break
        path = (*path, changed[0])
        if changed[0] not in theirs:
            return InvalidInput(
                f"{what} cannot be stored: {_place(path)} would be lost. Keys come back as text."
            )
        value, back = ours[changed[0]], theirs[changed[0]]
    how = (
        "would not come back equal"
        if type(value) is type(back)
        else f"is {type(value).__name__} and would come back as {type(back).__name__}"
    )
    return InvalidInput(
        f"{what} cannot be stored: {_place(path)} {how}. Annotate its type "
        "(a checkpoint also takes type=), put it in a model, or use plain JSON."
    )


def _problem(part: Any) -> str | None:
    if isinstance(part, str):
        return None if is_unicode(part) else "holds a lone surrogate"
    if (isinstance(part, float) and not math.isfinite(part)) or (isinstance(part, Decimal) and part.is_nan()):
        return "is NaN or infinite"
    if isinstance(part, int) and abs(part) >= _MAX_INT:
        return "has more than 4,299 digits"
    if isinstance(part, Secret | SecretStr | SecretBytes):
        return "is a secret, which the log must not hold. Pass it through deps"
    if isinstance(part, Iterator):
        return "is an iterator. Make it a list"
    return None if _is_writable(part) else f"is {type(part).__name__}, which has no JSON form"


def _is_writable(part: Any) -> bool:
    try:
        to_json(part, bytes_mode="base64")
    except ValueError:
        return False
    return True


def _children(part: Any) -> dict[Any, Any] | None:
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(part, BaseModel):
        pairs = {**part.__dict__, **(part.model_extra or {}), **(part.__pydantic_private__ or {})}.items()
    elif dataclasses.is_dataclass(part) and not isinstance(part, type):
        pairs = ((field.name, getattr(part, field.name, None)) for field in dataclasses.fields(part))
    elif isinstance(part, Mapping):
        pairs = part.items()
    elif isinstance(part, list | tuple | set | frozenset):
        pairs = enumerate(part)
    else:
        return None
    return dict(pairs)


def _place(path: Path) -> str:
    return f"field {'.'.join(map(str, path))!r}" if path else "the value"


def too_deep(what: str) -> LimitExceeded:
    return LimitExceeded(f"{what} is nested more than {MAX_DEPTH} levels deep, or contains itself.")
