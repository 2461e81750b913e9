"""Says which field of a value cannot be stored, and why. Messages never quote a value: it may be secret."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from decimal import Decimal
from typing import Any

from pydantic import BaseModel, Secret, SecretBytes, SecretStr, ValidationError
from pydantic_core import to_json

from orchestrator.errors import InvalidInput, LimitExceeded, OrchestratorError
from orchestrator.limits import MAX_DEPTH, is_unicode, storable
from orchestrator.saga import notes

Path = tuple[Any, ...]

# The types of pydantic's errors for a key that a model or a dataclass does not have.
UNKNOWN_FIELD = "extra_forbidden", "unexpected_keyword_argument"
# A trigger's run is given a whole fact, and its type may take only some of these.
_FACT_FIELDS = {"key", "value", "version", "at", "by", "run_id"}

_MAX_LISTED = 5
# pydantic writes a longer number, but does not read it.
_MAX_INT = 10**4_299


def describe(error: Exception, what: str) -> str:
    if not isinstance(error, ValidationError):
        return f"{what} cannot be stored as JSON: {error}."
    problems = [f"{_place(tuple(each['loc']))}: {each['msg']}" for each in error.errors()[:_MAX_LISTED]]
    more = f"; and {error.error_count() - _MAX_LISTED} more" if error.error_count() > _MAX_LISTED else ""
    return storable(f"{what} does not fit its type: {'; '.join(problems)}{more}.")


def misfit(error: Exception, what: str) -> str:
    """Why a stored value could not be read."""
    if isinstance(error, ValidationError):
        return describe(error, what)
    return storable(f"{what} cannot be read: {error}.")


def missing(stored: Any, written: Any, path: Path = ()) -> Iterator[Path]:
    """The keys in `stored` that are not in `written`, which is the same value after a type has read it."""
    if type(stored) is type(written) is list and len(stored) == len(written):
        for index, part in enumerate(stored):
            yield from missing(part, written[index], (*path, index))
    elif type(stored) is type(written) is dict:
        # A field that nobody set may go, unless there is a new one, which may be it under another name.
        spare = {notes.UNSET, *(notes.unset_in(stored) if written.keys() <= stored.keys() else ())}
        if not path and stored.keys() == _FACT_FIELDS:
            spare = _FACT_FIELDS
        for key, part in stored.items():
            if key in written:
                yield from missing(part, written[key], (*path, key))
            elif key not in spare:
                yield (*path, key)


def dropping(paths: list[Path], what: str) -> InvalidInput:
    more = f" and {len(paths) - _MAX_LISTED:,} more" if len(paths) > _MAX_LISTED else ""
    return InvalidInput(
        storable(
            f"{what} does not fit its type, which would drop {', '.join(map(_place, paths[:_MAX_LISTED]))}"
            f"{more}. Put the field back, or give its old name as the validation_alias of the new one."
        )
    )


def check_depth(stored: Any, text: bytes, what: str) -> None:
    if len(text) <= 2 * MAX_DEPTH or text.count(b"[") + text.count(b"{") <= MAX_DEPTH:
        return
    level = [stored]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
    if any(isinstance(value, dict | list) for value in level):
        raise _too_deep(what)


def equal(value: Any, back: Any, *, unset: bool = True) -> bool:
    """Without `unset`, a model's fields that are set in neither are left out."""
    try:
        if value == back:
            return True
    except (ValueError, TypeError, ArithmeticError):
        return False
    if isinstance(value, datetime) and isinstance(back, datetime):
        # In the hour that happens twice, Python finds no time equal to one with another tzinfo object.
        return value.isoformat() == back.isoformat()
    ours, theirs = _children(value), _children(back)
    if type(value) is not type(back) or ours is None or theirs is None or ours.keys() != theirs.keys():
        return False
    if isinstance(value, BaseModel) and not unset:
        ours = {key: ours[key] for key in (value.model_fields_set | back.model_fields_set) & ours.keys()}
    return all(equal(part, theirs[key], unset=unset) for key, part in ours.items())


def find(value: Any, what: str) -> OrchestratorError | None:
    """The first part of a value that JSON cannot hold, if there is one."""
    pending: list[tuple[Path, Any]] = [((), value)]
    while pending:
        path, part = pending.pop()
        children = _children(part)
        if children is not None:
            if len(path) >= MAX_DEPTH:
                return _too_deep(what)
            for key, child in reversed(children.items()):
                pending += [((*path, key), child), ((*path, key), key)]
        elif problem := _problem(part):
            return InvalidInput(storable(f"{what} cannot be stored: {_place(path)} {problem}."))
    return None


def difference(value: Any, back: Any, what: str) -> InvalidInput:
    """Names the innermost part that came back changed."""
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
                storable(f"{what} cannot be stored: {_place(path)} would be lost. Keys come back as text.")
            )
        value, back = ours[changed[0]], theirs[changed[0]]
    how = (
        "would not come back equal"
        if type(value) is type(back)
        else f"is {type(value).__name__} and would come back as {type(back).__name__}"
    )
    return InvalidInput(
        storable(
            f"{what} cannot be stored: {_place(path)} {how}. Annotate its type "
            "(a checkpoint also takes type=), put it in a model, or use plain JSON."
        )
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


def _too_deep(what: str) -> LimitExceeded:
    return LimitExceeded(f"{what} is nested more than {MAX_DEPTH} levels deep, or contains itself.")
