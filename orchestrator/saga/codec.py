"""Turns users' values into stored JSON and back, by their annotation, and refuses what would change."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from functools import cached_property
from itertools import product
from typing import Any
from uuid import UUID

from pydantic import BaseModel, PydanticUserError, ValidationError
from pydantic_core import SchemaSerializer, SchemaValidator, from_json, to_json

from orchestrator.errors import DefinitionError, InvalidInput
from orchestrator.limits import MAX_VALUE_BYTES
from orchestrator.saga import codec_errors, codec_metadata, codec_schemas
from orchestrator.saga.annotations import adapter_of

# A type with none of these nodes has no value that needs notes.
_NOTED_KINDS = {"default", "datetime", "time", "set", "frozenset", "function-plain"}
_KINDS_WITH_FIELDS = {"model", "dataclass", "typed-dict"}


class Codec:
    """`names` and `imports` say where to find the types that the annotation's classes name as text."""

    def __init__(
        self, annotation: Any, what: str, names: Mapping[str, Any] | None = None, *, imports: bool = True
    ) -> None:
        self.annotation = annotation
        try:
            adapter = adapter_of(annotation, names or {}, imports=imports)
        except (PydanticUserError, NameError, TypeError) as error:
            raise DefinitionError(
                f"{what} is annotated as {annotation!r}, which cannot be stored as JSON. Use a pydantic "
                f"model, a dataclass or a plain type. ({str(error).splitlines()[0]})"
            ) from error
        self._adapter = adapter
        self._writer, self._reader = adapter.serializer, adapter.validator
        self._acceptor = self._reader
        nodes: list[codec_schemas.Node] = []
        codec_schemas.rewrite(adapter.core_schema, nodes.append)
        kinds = {node["type"] for node in nodes}
        # The models and dataclasses within the type.
        self.classes: set[type] = {node["cls"] for node in nodes if node["type"] in ("model", "dataclass")}
        self._needs_notes = bool(kinds & _NOTED_KINDS)
        self._has_fields = bool(kinds & _KINDS_WITH_FIELDS)
        self._schema = codec_schemas.rewrite(adapter.core_schema, codec_schemas.for_storage)
        if kinds & {"bytes", "generator"}:
            # A model's own serializer knows nothing of our settings, so build new ones throughout.
            self._writer = SchemaSerializer(self._schema, codec_schemas.BASE64, _use_prebuilt=False)
            self._reader = SchemaValidator(self._schema, codec_schemas.BASE64, _use_prebuilt=False)
            self._acceptor = self._acceptor if "bytes" in kinds else self._reader

    def accept(self, value: Any, what: str) -> Any:
        """Validate a caller's input, which may be the type itself or plain data of its shape."""
        return self._accept(value, what, checks=True)

    def encode(self, value: Any, what: str, max_bytes: int, setting: str = "max_value_bytes") -> Any:
        """The JSON value to store. It is read back and compared first."""
        codec_errors.check_extent(value, what, max_bytes, setting)
        return self._encode(value, what, max_bytes, setting, trust=True)

    def decode(self, stored: Any, what: str) -> Any:
        """A fresh copy of a stored value, as its type. It is refused if the type would drop a part of it.

        It passed its validators when it was stored, so one that refuses it now, as "must be in the future"
        will, is passed over.
        """
        text = to_json(stored)
        if self.annotation is Any:
            return self._reader.validate_json(text)
        refusal: Exception | None = None
        # A field that has been renamed may have its old name as an alias.
        for checks, by_alias in product((True, False), (False, True)):
            try:
                value = self._read(stored, text, checks=checks, by_alias=by_alias)
                if dropped := self._dropped(value, stored, text, by_alias):
                    raise codec_errors.dropping(dropped, what)
            except Exception as error:
                refusal = error if refusal is None or not by_alias else refusal
            else:
                return value
        assert refusal is not None
        if isinstance(refusal, ValueError) and not isinstance(refusal, InvalidInput):
            raise InvalidInput(codec_errors.misfit(refusal, what)) from refusal
        raise refusal

    def decode_foreign(self, stored: Any, what: str, *, again: bool = False) -> Any:
        """For JSON that others wrote, such as a webhook's, which may use a model's aliases or have more.

        With `again`, it has passed its validators before, so they are treated as in `decode`.
        """
        if self.annotation is Any:
            return codec_metadata.remove(stored)
        if again:
            with suppress(Exception):
                return self.decode_foreign(stored, what)
        try:
            return self._read(stored, to_json(stored), checks=not again, by_alias=True)
        except ValueError as error:
            raise InvalidInput(codec_errors.misfit(error, what)) from error

    def store(self, value: Any, what: str, max_bytes: int) -> Any:
        """`accept`, and then `encode`. Every validator must pass now."""
        if self.annotation is not Any and isinstance(value, Iterator):
            value = codec_errors.drawn(value, what, max_bytes)
        codec_errors.check_extent(value, what, max_bytes, "max_value_bytes")
        return self._encode(self.accept(value, what), what, max_bytes, "max_value_bytes", trust=False)

    def repeats(self, value: Any, stored: Any) -> bool:
        """Whether a caller's input is the one that was stored, though its validators may refuse it by now.

        A field that neither has set does not count, since a default may be a new id or the time.
        """
        try:
            codec_errors.check_extent(value, "The input", MAX_VALUE_BYTES, "max_value_bytes")
            given = self._accept(value, "The input", checks=False)
            return codec_errors.equal(given, self.decode(stored, "The input"), unset=False)
        except InvalidInput:
            return False

    def decode_each(self, stored: list[Any], what: str) -> list[Any]:
        """The results of a step's items. That of a skipped one is None."""
        return [None if each is None else self.decode(each, what) for each in stored]

    def json_schema(self, *, by_alias: bool) -> dict[str, Any]:
        """Empty where the type has none."""
        try:
            return self._adapter.json_schema(by_alias=by_alias)
        except PydanticUserError:
            return {}

    @cached_property
    def _lenient_reader(self) -> SchemaValidator:
        schema = codec_schemas.rewrite(self._schema, codec_schemas.without_checks)
        return SchemaValidator(schema, codec_schemas.BASE64, _use_prebuilt=False)

    def _accept(self, value: Any, what: str, *, checks: bool) -> Any:
        if self.annotation is Any:
            return value
        if type(value) in (dict, list, str):
            with suppress(ValueError):
                # A stored value, as an event holds it.
                if codec_metadata.may_be_in(text := to_json(value)) and value == from_json(
                    text
                ) != codec_metadata.remove(value):
                    return self._read(value, text, checks=checks, by_alias=True)
        validator = self._acceptor if checks else self._lenient_reader
        try:
            return validator.validate_python(value)
        except ValidationError as error:
            refusal = error
        try:
            # Stored inputs use field names, and a strict model takes dates and the like as text in JSON only.
            if codec_errors.find(value, what) is None and from_json(text := to_json(value)) == value:
                return validator.validate_json(text, by_name=True)
        except ValueError:
            pass
        raise InvalidInput(codec_errors.describe(refusal, what)) from refusal

    def _encode(self, value: Any, what: str, max_bytes: int, setting: str, *, trust: bool) -> Any:
        """With `trust`, models that were validated when they were made need not pass again."""
        try:
            text = self._write(value)
            _check_size(text, what, max_bytes, setting)
            stored = from_json(text, allow_inf_nan=False)
            codec_errors.check_depth(stored, text, what)
            if self._needs_notes:
                text = to_json(stored := codec_metadata.add(value, stored))
                _check_size(text, what, max_bytes, setting)
                codec_errors.check_depth(stored, text, what)
            try:
                back = self._read(stored, text)
            except Exception:
                if not (trust and _is_validated(value)):
                    raise
                back = self._read(stored, text, checks=False)
        except (ValueError, TypeError, RecursionError) as error:
            raise codec_errors.find(value, what) or InvalidInput(
                codec_errors.describe(error, what)
            ) from error
        if not codec_errors.equal(value, back):
            raise codec_errors.find(value, what) or codec_errors.difference(value, back, what)
        return stored

    def _write(self, value: Any) -> bytes:
        return self._writer.to_json(value, by_alias=False, round_trip=True, warnings=False)

    def _read(self, stored: Any, text: bytes, *, checks: bool = True, by_alias: bool = False) -> Any:
        """`text` is `stored` as JSON."""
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
        """The stored fields that `value` has no place for, and that no alias or validator has taken."""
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


def _check_size(text: bytes, what: str, max_bytes: int, setting: str) -> None:
    if len(text) > max_bytes:
        raise codec_errors.too_large(what, f"{len(text):,}", max_bytes, setting)


def _is_validated(value: Any) -> bool:
    """Whether it consists of objects whose checks ran when they were made."""
    if isinstance(value, list | tuple | dict):
        return all(map(_is_validated, value.values() if isinstance(value, dict) else value))
    return any(hasattr(value, name) for name in ("__pydantic_validator__", "__post_init__"))


ANY_JSON = Codec(Any, "A value")
_MAX_KNOWN = 1_024
_known: dict[tuple[Any, str], Codec] = {}


def codec_of(
    annotation: Any, what: str, names: Mapping[str, Any] | None = None, *, imports: bool = True
) -> Codec:
    """Building one takes long, and a step may ask for the same at every checkpoint."""
    if annotation is Any:
        return ANY_JSON
    # Unions are equal in any order, but do not decode alike.
    key = annotation, repr(annotation)
    try:
        codec = _known.get(key)
    except TypeError:
        return Codec(annotation, what, names, imports=imports)
    if codec is None:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        codec = _known[key] = Codec(annotation, what, names, imports=imports)
    return codec


def plain(value: Any, what: str, max_bytes: int) -> Any:
    """For a value whose reader brings its own type: JSON, or one model, dataclass, date or the like."""
    return (codec_of(type(value), what) if _is_typed(value) else ANY_JSON).encode(value, what, max_bytes)


def published(value: Any, what: str, max_bytes: int) -> Any:
    """As `plain`, for a value that is never decoded by a type, and so needs no notes."""
    stored = plain(value, what, max_bytes)
    return codec_metadata.remove(stored) if _is_typed(value) else stored


def _is_typed(value: Any) -> bool:
    return isinstance(value, BaseModel | date | time | timedelta | Decimal | UUID) or (
        is_dataclass(value) and not isinstance(value, type)
    )
