"""This module converts users' values to stored JSON and back, by their type annotations.

A value is refused if it would not come back equal, so a step sees the same value before and after a crash.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import product
from types import NoneType
from typing import Any
from uuid import UUID

from pydantic import BaseModel, PydanticUserError, ValidationError
from pydantic_core import SchemaSerializer, SchemaValidator, from_json, to_json

from orchestrator.errors import DefinitionError, InvalidInput
from orchestrator.limits import MAX_DEPTH, MAX_VALUE_BYTES
from orchestrator.saga import codec_errors, codec_metadata, codec_schema_rewriting
from orchestrator.saga.annotations import adapter_of
from orchestrator.value_size import SizeEstimator, TooDeep, is_small_and_plain

# Only a type whose pydantic schema has one of these kinds of node can need metadata (see `codec_metadata`).
_KINDS_WITH_METADATA = {"default", "datetime", "time", "set", "frozenset", "function-plain"}
_KINDS_WITH_FIELDS = {"model", "dataclass", "typed-dict"}
# A value of up to this size is serialised before it is refused, so that the error can give its exact size.
_ALWAYS_WRITTEN_BYTES = 6 * 1024 * 1024
_MAX_CACHED = 1_024
_PLAIN_TYPES = NoneType, bool, int, str


class Codec:
    """A `Codec` encodes values of one type as JSON for the event log, and decodes them again.

    `what` names the value in errors. For annotations that are written as text, `names` gives the local names
    that they may use, and `imports` allows running the `TYPE_CHECKING` imports that they need.
    """

    def __init__(
        self, annotation: Any, what: str, names: Mapping[str, Any] | None = None, *, imports: bool = True
    ) -> None:
        self.annotation = annotation
        # The types whose values need no conversion and no validator, which is so only in an annotation that
        # consists of just that type.
        self._plain_types = {kind for kind in _PLAIN_TYPES if annotation is Any or annotation is kind}
        if annotation is None:
            self._plain_types.add(NoneType)
        try:
            adapter = adapter_of(annotation, names or {}, imports=imports)
        except (PydanticUserError, NameError, TypeError) as error:
            raise DefinitionError(
                f"{what} is annotated as {annotation!r}, which cannot be stored as JSON. Use a pydantic "
                f"model, a dataclass or a plain type. ({str(error).splitlines()[0]})"
            ) from error
        self._adapter = adapter
        self._writer, self._reader = adapter.serializer, adapter.validator
        self._input_validator = self._reader
        nodes: list[codec_schema_rewriting.Node] = []
        codec_schema_rewriting.rewrite(adapter.core_schema, nodes.append)
        kinds = {node["type"] for node in nodes}
        # The models and dataclasses within the type.
        self.classes: set[type] = {node["cls"] for node in nodes if node["type"] in ("model", "dataclass")}
        self.declares_class = isinstance(annotation, type) and annotation in self.classes
        self._needs_metadata = bool(kinds & _KINDS_WITH_METADATA)
        self._has_fields = bool(kinds & _KINDS_WITH_FIELDS)
        self._schema = codec_schema_rewriting.rewrite(adapter.core_schema, codec_schema_rewriting.for_storage)
        if kinds & {"bytes", "generator"}:
            # A model's prebuilt serializer would ignore the base64 setting, so build new ones for every part.
            self._writer = SchemaSerializer(self._schema, codec_schema_rewriting.BASE64, _use_prebuilt=False)
            self._reader = SchemaValidator(self._schema, codec_schema_rewriting.BASE64, _use_prebuilt=False)
            self._input_validator = self._input_validator if "bytes" in kinds else self._reader

    def accept(self, value: Any, what: str) -> Any:
        """Validates a caller's input: an instance of the declared type, or plain data of the same shape."""
        return self._accept(value, what, checks=True)

    def encode(self, value: Any, what: str, max_bytes: int, setting: str = "max_value_bytes") -> Any:
        """Returns the JSON value to store, after checking that it decodes to an equal value.

        If the JSON exceeds `max_bytes`, the error tells the user to raise the setting named by `setting`.
        """
        if type(value) in self._plain_types and _surely_fits(value, max_bytes):
            return value
        check_extent(value, what, max_bytes, setting)
        return self._encode(value, what, max_bytes, setting, trust=True)

    def decode(self, stored: Any, what: str) -> Any:
        """Decodes stored JSON into a new value of the declared type. Raises if a stored field would be lost.

        A user's validator that now refuses the value is skipped, since the value passed when it was stored.
        For example, a date that had to be in the future may have passed by now.
        """
        if type(stored) in self._plain_types and not (type(stored) is str and "[_" in stored):
            return stored
        text = to_json(stored)
        if self.annotation is Any:
            return self._reader.validate_json(text)
        refusal: Exception | None = None
        # A field that has been renamed may have its old name as an alias.
        for checks, by_alias in product((True, False), (False, True)):
            try:
                value = self._read(stored, text, checks=checks, by_alias=by_alias)
                if dropped := self._dropped(value, stored, text, by_alias):
                    raise codec_errors.dropped_fields_error(dropped, what)
            except Exception as error:
                refusal = error if refusal is None or not by_alias else refusal
            else:
                return value
        assert refusal is not None
        if isinstance(refusal, ValueError) and not isinstance(refusal, InvalidInput):
            raise InvalidInput(codec_errors.describe_unreadable(refusal, what)) from refusal
        raise refusal

    def decode_foreign(self, stored: Any, what: str, *, again: bool = False) -> Any:
        """Decodes JSON from another program, such as a webhook's, which may have aliases or extra fields.

        `again` says that the value has passed its validators before, so a validator that refuses it now is
        skipped.
        """
        if self.annotation is Any:
            return codec_metadata.remove(stored)
        if again:
            with suppress(Exception):
                return self.decode_foreign(stored, what)
        try:
            return self._read(stored, to_json(stored), checks=not again, by_alias=True)
        except ValueError as error:
            raise InvalidInput(codec_errors.describe_unreadable(error, what)) from error

    def store(self, value: Any, what: str, max_bytes: int, setting: str = "max_value_bytes") -> Any:
        """Validates a caller's input against the declared type, and returns the JSON value to store.

        No validator is skipped, even for a model that was validated when it was created.
        """
        if type(value) in self._plain_types and _surely_fits(value, max_bytes):
            return value
        if self.annotation is not Any and isinstance(value, Iterator):
            value = _to_list(value, what, max_bytes)
        check_extent(value, what, max_bytes, setting)
        return self._encode(self.accept(value, what), what, max_bytes, setting, trust=False)

    def is_same_input(self, value: Any, stored: Any) -> bool:
        """Returns whether a caller's input equals a stored input, even if a validator would refuse it by now.

        A field that both inputs leave at its default is not compared, since the default may be a new id or
        the current time.
        """
        try:
            check_extent(value, "The input", MAX_VALUE_BYTES, "max_value_bytes")
            given = self._accept(value, "The input", checks=False)
            return codec_errors.equal(given, self.decode(stored, "The input"), unset=False)
        except InvalidInput:
            return False

    def decode_each(self, stored: list[Any], what: str) -> list[Any]:
        """Decodes the results of a fan-out step, one for each item. The result of a skipped item is None."""
        return [None if each is None else self.decode(each, what) for each in stored]

    def json_schema(self, *, by_alias: bool) -> dict[str, Any]:
        """Returns the type's JSON Schema, or an empty one if the type has none."""
        try:
            return self._adapter.json_schema(by_alias=by_alias)
        except PydanticUserError:
            return {}

    @cached_property
    def _lenient_reader(self) -> SchemaValidator:
        schema = codec_schema_rewriting.rewrite(self._schema, codec_schema_rewriting.without_checks)
        return SchemaValidator(schema, codec_schema_rewriting.BASE64, _use_prebuilt=False)

    def _accept(self, value: Any, what: str, *, checks: bool) -> Any:
        if self.annotation is Any:
            return value
        if type(value) in (dict, list, str):
            with suppress(ValueError):
                # The caller may have copied a stored value from an event, with its metadata still in it.
                if codec_metadata.may_be_in(text := to_json(value)) and value == from_json(
                    text
                ) != codec_metadata.remove(value):
                    return self._read(value, text, checks=checks, by_alias=True)
        validator = self._input_validator if checks else self._lenient_reader
        try:
            return validator.validate_python(value)
        except ValidationError as error:
            refusal = error
        try:
            # Stored inputs use field names, and a strict model takes dates and the like as text in JSON only.
            if (
                codec_errors.find_unstorable(value, what) is None
                and from_json(text := to_json(value)) == value
            ):
                return validator.validate_json(text, by_name=True)
        except ValueError:
            pass
        raise InvalidInput(codec_errors.describe(refusal, what)) from refusal

    def _encode(self, value: Any, what: str, max_bytes: int, setting: str, *, trust: bool) -> Any:
        """Returns a value's JSON to store, after checking its size and that it decodes to an equal value.

        With `trust`, a model that was validated when it was created need not pass its validators again.
        """
        try:
            text = self._write(value)
            _check_size(text, what, max_bytes, setting)
            stored = from_json(text, allow_inf_nan=False)
            check_depth(stored, text, what)
            if self._needs_metadata:
                text = to_json(stored := codec_metadata.add(value, stored))
                _check_size(text, what, max_bytes, setting)
                check_depth(stored, text, what)
            try:
                back = self._read(stored, text)
            except Exception:
                if not (trust and _is_validated(value)):
                    raise
                back = self._read(stored, text, checks=False)
        except (ValueError, TypeError, RecursionError) as error:
            if unstorable := codec_errors.find_unstorable(value, what):
                raise unstorable from None
            raise InvalidInput(codec_errors.describe(error, what)) from error
        if not codec_errors.equal(value, back):
            raise codec_errors.find_unstorable(value, what) or codec_errors.difference(value, back, what)
        return stored

    def _write(self, value: Any) -> bytes:
        return self._writer.to_json(value, by_alias=False, round_trip=True, warnings=False)

    def _read(self, stored: Any, text: bytes, *, checks: bool = True, by_alias: bool = False) -> Any:
        """Decodes the JSON value `stored`, which is also given serialised as `text`.

        If `checks` is false, users' validators that refuse the value are skipped.
        """
        reader = self._reader if checks else self._lenient_reader
        if self.annotation is Any or not codec_metadata.may_be_in(text):
            return reader.validate_json(text, by_alias=by_alias, by_name=True)
        try:
            value = reader.validate_json(
                to_json(codec_metadata.remove(stored)), by_alias=by_alias, by_name=True
            )
        except Exception:
            # pydantic does not validate a default, so a field's type or validator may refuse its None.
            sparse = to_json(codec_metadata.remove(stored, unset_nulls=True))
            value = reader.validate_json(sparse, by_alias=by_alias, by_name=True)
        return codec_metadata.apply(value, stored)

    def _dropped(self, value: Any, stored: Any, text: bytes, by_alias: bool) -> list[codec_errors.Path]:
        """Returns the paths of the stored fields that were lost in decoding, because the type lacks them.

        A field that an alias or a validator has consumed does not count as lost.
        """
        if not self._has_fields or (written := self._write(value)) == text:
            return []
        if not (missing := list(codec_errors.missing(stored, from_json(written)))):
            return []
        try:
            bare = to_json(codec_metadata.remove(stored, unset_nulls=True))
            self._lenient_reader.validate_json(bare, by_alias=by_alias, by_name=True, extra="forbid")
        except ValidationError as error:
            unknown = {
                each["loc"][-1] for each in error.errors() if each["type"] in codec_errors.UNKNOWN_FIELD
            }
            return [path for path in missing if path[-1] in unknown]
        return []


def _surely_fits(value: str | int | None, max_bytes: int) -> bool:
    """Returns whether a plain value can certainly be stored as it is, within `max_bytes` of JSON."""
    if isinstance(value, str):
        # An escape takes up to six bytes. Text with "[_" could be taken for a time with our metadata.
        return 6 * len(value) + 2 <= max_bytes and value.isascii() and "[_" not in value
    return max_bytes > 20 and (value is None or -(2**63) < value < 2**63)


def check_extent(value: Any, what: str, max_bytes: int, setting: str) -> None:
    """Refuses a value that is far too large or too deep to serialise, without walking through all of it."""
    if is_small_and_plain(value, _ALWAYS_WRITTEN_BYTES):
        return
    measure = SizeEstimator(most := max(max_bytes, _ALWAYS_WRITTEN_BYTES))
    try:
        size = measure.of(value)
    except TooDeep:
        raise codec_errors.too_deep(what) from None
    if size > most:
        raise codec_errors.too_large(what, f"at least {size:,}", max_bytes, setting)
    if measure.has_iterator:
        raise codec_errors.find_unstorable(value, what) or InvalidInput(
            f"{what} cannot be stored: it holds an iterator."
        )


def _to_list(items: Iterator[Any], what: str, max_bytes: int) -> list[Any]:
    """Returns an iterator's items as a list. Raises once they exceed `max_bytes`, since it may never end."""
    found, size, measure = [], 0, SizeEstimator(max_bytes)
    for item in items:
        try:
            size += measure.of(item) + 2
        except TooDeep:
            raise codec_errors.too_deep(what) from None
        if size > max_bytes:
            raise codec_errors.too_large(what, f"at least {size:,}", max_bytes, "max_value_bytes")
        found.append(item)
    return found


def check_depth(stored: Any, text: bytes, what: str) -> None:
    """Refuses a JSON value that is nested too deeply. `text` is the value's JSON text."""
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
        raise codec_errors.too_deep(what)


def _check_size(text: bytes, what: str, max_bytes: int, setting: str) -> None:
    if len(text) > max_bytes:
        raise codec_errors.too_large(what, f"{len(text):,}", max_bytes, setting)


def _is_validated(value: Any) -> bool:
    """Returns whether a value consists only of objects that were validated when they were created."""
    if isinstance(value, list | tuple | dict):
        return all(map(_is_validated, value.values() if isinstance(value, dict) else value))
    return any(hasattr(value, name) for name in ("__pydantic_validator__", "__post_init__"))


ANY_JSON = Codec(Any, "A value")
_cache: dict[tuple[Any, str], Codec] = {}


def codec_of(
    annotation: Any, what: str, names: Mapping[str, Any] | None = None, *, imports: bool = True
) -> Codec:
    """Returns the cached JSON codec for a type. Building one is slow, and every checkpoint may need it."""
    if annotation is Any:
        return ANY_JSON
    # `A | B` equals `B | A`, but they decode differently, so the key includes the `repr`.
    key = annotation, repr(annotation)
    try:
        codec = _cache.get(key)
    except TypeError:
        return Codec(annotation, what, names, imports=imports)
    if codec is None:
        if len(_cache) >= _MAX_CACHED:
            _cache.clear()
        codec = _cache[key] = Codec(annotation, what, names, imports=imports)
    return codec


def encode_untyped(value: Any, what: str, max_bytes: int) -> Any:
    """Encodes as JSON a value that has no declared type, such as a signal's payload.

    The code that reads the value supplies the type. The value must be plain JSON, or a single model,
    dataclass, date or the like.
    """
    return (codec_of(type(value), what) if _is_typed(value) else ANY_JSON).encode(value, what, max_bytes)


def encode_plain_json(value: Any, what: str, max_bytes: int) -> Any:
    """Encodes a value that has no declared type as plain JSON, for readers that never decode it to a type.

    Unlike `encode_untyped`, this leaves out our metadata about unset fields and time zones.
    """
    stored = encode_untyped(value, what, max_bytes)
    return codec_metadata.remove(stored) if _is_typed(value) else stored


def _is_typed(value: Any) -> bool:
    return isinstance(value, BaseModel | date | time | timedelta | Decimal | UUID) or (
        is_dataclass(value) and not isinstance(value, type)
    )
