"""Turns users' values into stored JSON and back, by their annotation, and refuses what would change."""

from dataclasses import is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from pydantic import BaseModel, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import CoreConfig, SchemaSerializer, SchemaValidator, from_json, to_json

from orchestrator.errors import DefinitionError, InvalidInput, LimitExceeded
from orchestrator.saga import faults

_BASE64 = CoreConfig(ser_json_bytes="base64", val_json_bytes="base64")


class Codec:
    def __init__(self, annotation: Any, what: str) -> None:
        self.annotation = annotation
        try:
            adapter = _adapter(annotation)
        except (PydanticUserError, NameError, TypeError) as error:
            raise DefinitionError(
                f"{what} is annotated as {annotation!r}, which cannot be stored as JSON. Use a pydantic "
                f"model, a dataclass or a plain type. ({str(error).splitlines()[0]})"
            ) from error
        self._adapter = adapter
        self._writer, self._reader = adapter.serializer, adapter.validator
        self._holds_bytes = False
        # The models and dataclasses within the type.
        self.classes: set[type] = set()
        schema: Any = self._with_base64(adapter.core_schema)
        if self._holds_bytes:
            # A model's own serializer knows nothing of our settings, so build new ones throughout.
            self._writer = SchemaSerializer(schema, _BASE64, _use_prebuilt=False)
            self._reader = SchemaValidator(schema, _BASE64, _use_prebuilt=False)

    def accept(self, value: Any, what: str) -> Any:
        """Validate a caller's input, which may be the type itself or plain data of its shape."""
        if self.annotation is Any:
            return value
        try:
            return self._adapter.validate_python(value)
        except ValidationError as error:
            refusal = error
        try:
            # Stored inputs use field names, and a strict model takes dates and the like as text in JSON only.
            if faults.find(value, what) is None and from_json(text := to_json(value)) == value:
                return self._adapter.validate_json(text, by_name=True)
        except ValueError:
            pass
        raise InvalidInput(faults.describe(refusal, what)) from refusal

    def encode(self, value: Any, what: str, max_bytes: int, setting: str = "max_value_bytes") -> Any:
        """The JSON value to store. It is read back and compared first."""
        try:
            text = self._writer.to_json(value, by_alias=False, round_trip=True, warnings=False)
            if len(text) > max_bytes:
                raise LimitExceeded(
                    f"{what} is {len(text):,} bytes as JSON; the limit is {max_bytes:,}. "
                    f"Store it elsewhere and pass a reference, or raise {setting}."
                )
            stored = from_json(text, allow_inf_nan=False)
            faults.check_depth(stored, text, what)
            back = self._read(text)
        except (ValueError, TypeError, RecursionError) as error:
            raise faults.find(value, what) or InvalidInput(faults.describe(error, what)) from error
        if not faults.equal(value, back):
            raise faults.find(value, what) or faults.difference(value, back, what)
        return stored

    def decode(self, stored: Any, what: str) -> Any:
        """A fresh copy of a stored value, as its type."""
        try:
            return self._read(to_json(stored))
        except ValidationError as error:
            raise InvalidInput(faults.describe(error, what)) from error

    def decode_foreign(self, stored: Any, what: str) -> Any:
        """For JSON that others wrote, such as a webhook's, which may use a model's aliases."""
        try:
            return self._reader.validate_json(to_json(stored), by_alias=True, by_name=True)
        except ValidationError as error:
            raise InvalidInput(faults.describe(error, what)) from error

    def store(self, value: Any, what: str, max_bytes: int) -> Any:
        """`accept`, and then `encode`."""
        return self.encode(self.accept(value, what), what, max_bytes)

    def decode_each(self, stored: list[Any], what: str) -> list[Any]:
        """The results of a step's items. That of a skipped one is None."""
        return [None if each is None else self.decode(each, what) for each in stored]

    def json_schema(self, *, by_alias: bool) -> dict[str, Any]:
        """Empty where the type has none."""
        try:
            return self._adapter.json_schema(by_alias=by_alias)
        except PydanticUserError:
            return {}

    def _read(self, text: bytes) -> Any:
        return self._reader.validate_json(text, by_alias=False, by_name=True)

    def _with_base64(self, schema: Any) -> Any:
        if type(schema) in (list, tuple):
            return type(schema)(map(self._with_base64, schema))
        if type(schema) is not dict:
            return schema
        kind = schema.get("type")
        # These keys hold users' data in a schema, but are ordinary names in a mapping of fields.
        opaque = ("default", "metadata") if isinstance(kind, str) else ()
        copy = {key: part if key in opaque else self._with_base64(part) for key, part in schema.items()}
        if kind == "bytes":
            self._holds_bytes = True
        elif kind in ("model", "dataclass", "typed-dict"):
            copy["config"] = {**copy.get("config", {}), **_BASE64}
            self.classes.update([schema["cls"]] if kind != "typed-dict" else ())
        return copy


def _adapter(annotation: Any) -> TypeAdapter[Any]:
    adapter = TypeAdapter(annotation)
    adapter.rebuild(raise_errors=True)
    return adapter


ANY_JSON = Codec(Any, "A value")
_MAX_KNOWN = 1_024
_known: dict[tuple[Any, str], Codec] = {}


def codec_of(annotation: Any, what: str) -> Codec:
    """Building one takes long, and a step may ask for the same at every checkpoint."""
    if annotation is Any:
        return ANY_JSON
    # Unions are equal in any order, but do not decode alike.
    key = annotation, repr(annotation)
    try:
        codec = _known.get(key)
    except TypeError:
        return Codec(annotation, what)
    if codec is None:
        if len(_known) >= _MAX_KNOWN:
            _known.clear()
        codec = _known[key] = Codec(annotation, what)
    return codec


def plain(value: Any, what: str, max_bytes: int) -> Any:
    """For a value whose reader brings its own type: JSON, or one model, dataclass, date or the like."""
    typed = isinstance(value, BaseModel | date | time | timedelta | Decimal | UUID) or (
        is_dataclass(value) and not isinstance(value, type)
    )
    return (codec_of(type(value), what) if typed else ANY_JSON).encode(value, what, max_bytes)
