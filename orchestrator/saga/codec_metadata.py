"""This module stores what pydantic's JSON omits: which fields were unset, and a time's zone and `fold`.

A model's JSON object holds every field, and lists the unset ones under the key `UNSET`. A time's text gets
suffixes such as `[_zone=Europe/Berlin]`. This metadata is added after pydantic has written the JSON. It is
removed before pydantic reads the JSON, and is then applied to the decoded value. So users' serializers and
validators never see it.
"""

import dataclasses
import re
from collections import deque
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from copy import deepcopy
from datetime import datetime, time, timedelta, timezone
from typing import Any, get_origin
from zoneinfo import ZoneInfo

from pydantic import AliasChoices, BaseModel, RootModel
from pydantic.fields import FieldInfo
from pydantic_core import to_json

UNSET = "__unset__"

_UNSET_KEY = to_json(UNSET)
_MICROSECOND = timedelta(microseconds=1)
_CLOCK = r"(?:\d{4}-\d\d-\d\d[T ])?\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[-+][\d:.]+)?"
_BARE_TIME = re.compile(_CLOCK, re.ASCII)
_NOTED_TIME = re.compile(
    rf"(?P<bare>{_CLOCK})(?=\[)(?:\[_zone=(?P<zone>[-+\w/]+)\]|\[_offset=(?P<offset_us>-?\d{{1,11}})us\])?"
    r"(?P<fold>\[_fold=1\])?",
    re.ASCII,
)


def may_be_in(text: bytes) -> bool:
    """Returns whether a JSON text may hold our metadata about unset fields and time zones.

    False is certain. This is quicker than searching the parsed value.
    """
    return _UNSET_KEY in text or b"[_" in text


def add(value: Any, written: Any) -> Any:
    """Adds metadata about unset fields and time zones to `written`, which is pydantic's JSON for `value`.

    Returns the new JSON value, in which the items of every set are also sorted.
    """
    if isinstance(value, RootModel):
        return add(value.root, written)
    if type(written) is str:
        return _with_suffixes(value, written) if isinstance(value, datetime | time) else written
    if type(written) is list:
        if not (isinstance(value, list | tuple | deque | set | frozenset) and len(value) == len(written)):
            return written
        items = list(map(add, value, written))
        return sorted(items, key=_rank) if isinstance(value, set | frozenset) else items
    if type(written) is not dict:
        return written
    if isinstance(value, Mapping):
        if len(value) != len(written):
            return written
        return {
            add(key, name): add(value.get(name, item), part)
            for (key, item), (name, part) in zip(value.items(), written.items(), strict=True)
        }
    fields = _fields(value)
    noted = {name: add(fields.get(name), part) for name, part in written.items()}
    if isinstance(value, BaseModel):
        given = value.model_fields_set
        if unset := [name for name in type(value).model_fields if name not in given and name in written]:
            noted[UNSET] = unset
    return noted


def remove(stored: Any, *, unset_nulls: bool = False) -> Any:
    """Returns a copy of stored JSON without our metadata about unset fields and time zones.

    With `unset_nulls`, the fields that are null and were never set explicitly are removed too.
    """

    def bare(part: Any) -> Any:
        if type(part) is str:
            return match["bare"] if (match := _noted_time(part)) else part
        if type(part) is list:
            return list(map(bare, part))
        if type(part) is not dict:
            return part
        omitted = [name for name in unset_in(part) if part.get(name) is None] if unset_nulls else ()
        return {bare(key): bare(item) for key, item in part.items() if key != UNSET and key not in omitted}

    return bare(stored)


def only_set(stored: Any) -> Any:
    """Returns stored JSON without the model fields that were left at their defaults.

    A default may be a new id or the current time, which would make two equal inputs differ.
    """
    if type(stored) is dict:
        unset = {UNSET, *unset_in(stored)}
        return {key: only_set(item) for key, item in stored.items() if key not in unset}
    return [*map(only_set, stored)] if type(stored) is list else stored


def with_changes_set(value: Any) -> Any:
    """Returns `value`, or a copy of it in which the fields that were changed in place count as set.

    After `cart.items.append(item)`, pydantic still regards `items` as unset, so `only_set` would drop it.
    """
    try:
        if next(_changed_in_place(value), None) is None:
            return value
    except RecursionError:
        # The codec refuses such a value.
        return value
    marked = deepcopy(value)
    for model, name in list(_changed_in_place(marked)):
        model.__pydantic_fields_set__.add(name)
    return marked


def _changed_in_place(value: Any) -> Iterator[tuple[BaseModel, str]]:
    """Yields the unset fields, of all the models within a value, that no longer hold their defaults."""
    if isinstance(value, BaseModel):
        for name, field in type(value).model_fields.items():
            if name not in value.model_fields_set and _differs_from_default(value.__dict__.get(name), field):
                yield value, name
    parts = value if isinstance(value, list | tuple | deque) else _fields(value).values()
    for part in value.values() if isinstance(value, dict) else parts:
        if type(part) not in (str, int, float, bool):
            yield from _changed_in_place(part)


def _differs_from_default(part: Any, field: FieldInfo) -> bool:
    if not (isinstance(part, list | dict | set | deque | BaseModel) or dataclasses.is_dataclass(part)):
        return False
    if field.default_factory is None:
        return bool(part != field.default)
    # Any other factory may give a new id or the current time, so its value cannot be compared.
    if field.default_factory is not type(part) and get_origin(field.default_factory) is not type(part):
        return False
    if isinstance(part, BaseModel):
        return bool(part.model_fields_set) or next(_changed_in_place(part), None) is not None
    return isinstance(part, list | dict | set | deque) and bool(part)


def unset_in(stored: dict[str, Any]) -> list[str]:
    """Returns the names of the fields that a stored model had left at their defaults."""
    names = stored.get(UNSET)
    return [name for name in names if type(name) is str] if type(names) is list else []


def apply(value: Any, stored: Any) -> Any:
    """Restores a decoded value's time zones and unset fields, from the metadata in its JSON, `stored`.

    Returns the restored value. `value` may be changed in place.
    """
    if isinstance(value, RootModel):
        value.__dict__["root"] = apply(value.root, stored)
    elif type(stored) is str:
        return _with_zone(value, match) if (match := _noted_time(stored)) else value
    elif type(stored) is list:
        return _apply_to_items(value, stored)
    elif type(stored) is dict and isinstance(value, MutableMapping):
        _apply_to_entries(value, stored)
    elif type(stored) is dict:
        _apply_to_fields(value, stored)
    return value


def _apply_to_items(value: Any, stored: list[Any]) -> Any:
    if isinstance(value, set | frozenset):
        noted = {_text(bare): part for part in stored if (bare := remove(part)) != part}
        return type(value)(apply(item, noted.get(_text(item))) for item in value) if noted else value
    if not (isinstance(value, list | tuple | deque) and len(value) == len(stored)):
        return value
    items = list(map(apply, value, stored))
    if isinstance(value, tuple):
        return tuple.__new__(type(value), items)
    value.clear()
    value.extend(items)
    return value


def _apply_to_entries(value: MutableMapping[Any, Any], stored: dict[str, Any]) -> None:
    names = [name for name in stored if name != UNSET]
    if len(names) != len(value):
        names = list(value)
    # A decoded TypedDict has its keys in the order of its class. Any other mapping keeps the stored order.
    names = [key if key in stored else name for key, name in zip(value, names, strict=True)]
    entries = [
        (apply(key, name), apply(item, stored.get(name)))
        for (key, item), name in zip(value.items(), names, strict=True)
    ]
    value.clear()
    for key, item in entries:
        value[key] = item


def _apply_to_fields(value: Any, stored: dict[str, Any]) -> None:
    is_model, unset, fields = isinstance(value, BaseModel), unset_in(stored), _fields(value)
    for name, part in fields.items():
        key = name if name in stored or not is_model else _alias_in(stored, type(value), name)
        if (changed := apply(part, stored.get(key))) is not part:
            if not is_model:
                object.__setattr__(value, name, changed)
            else:
                (value.__dict__ if name in value.__dict__ else value.__pydantic_extra__)[name] = changed
        # A validator may have moved a field that was not set to a new name.
        moved = key not in stored and part is None and not fields.keys() >= set(unset)
        if is_model and (key in unset or moved):
            value.__pydantic_fields_set__.discard(name)


def _alias_in(stored: dict[str, Any], model: type[BaseModel], name: str) -> str:
    alias = getattr(model.model_fields.get(name), "validation_alias", None)
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return next((each for each in choices if isinstance(each, str) and each in stored), name)


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, BaseModel):
        return value.__dict__ | (getattr(value, "__pydantic_extra__", None) or {})
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def _with_suffixes(value: datetime | time, text: str) -> str:
    zone, offset = _zone_name(value), value.utcoffset()
    suffixes = f"[_zone={zone}]" if zone else ""
    if not zone and offset and offset % timedelta(minutes=1):
        suffixes = f"[_offset={offset // _MICROSECOND}us]"
        # pydantic rounds the largest offsets to one that it cannot read.
        text = re.sub("([-+])24:00$", r"\g<1>23:59", text)
    suffixes += "[_fold=1]" if value.fold else ""
    # Leave the text alone if a user's serializer wrote the time in a format of its own.
    return text + suffixes if suffixes and _BARE_TIME.fullmatch(text) else text


def _zone_name(value: datetime | time) -> str | None:
    if isinstance(value.tzinfo, ZoneInfo):
        return value.tzinfo.key
    # A dateutil zone has no name, only the path of its file.
    if name := str(getattr(value.tzinfo, "_filename", "")).rpartition("zoneinfo/")[2]:
        with suppress(KeyError, ValueError, OSError):
            return name if value.replace(tzinfo=ZoneInfo(name)).utcoffset() == value.utcoffset() else None
    return None


def _noted_time(text: str) -> re.Match[str] | None:
    return _NOTED_TIME.fullmatch(text) if text.endswith("]") else None


def _with_zone(value: Any, noted: re.Match[str]) -> Any:
    if type(value) is str and value == noted["bare"]:
        return noted[0]
    if not isinstance(value, datetime | time):
        return value
    written = (datetime if isinstance(value, datetime) else time).fromisoformat(noted["bare"])
    if written.replace(tzinfo=None) != value.replace(tzinfo=None):
        # A validator has moved it to another zone.
        return value
    zone = value.tzinfo
    if noted["zone"]:
        try:
            zone = ZoneInfo(noted["zone"])
        except (KeyError, OSError):
            raise ValueError(f"this machine has no time zone named {noted['zone']!r}") from None
    elif noted["offset_us"]:
        zone = timezone(int(noted["offset_us"]) * _MICROSECOND)
    return value.replace(tzinfo=zone, fold=int(bool(noted["fold"])))


def _text(item: Any) -> bytes:
    """Returns normalised JSON text by which an item of a decoded set can be matched to its stored form."""
    text = to_json(item, by_alias=False, round_trip=True, bytes_mode="base64", fallback=str)
    return re.sub(b'[-+]00:00"', b'Z"', text)


def _rank(item: Any) -> tuple[bool, Any]:
    return (False, item) if type(item) in (int, float) else (True, to_json(item))
