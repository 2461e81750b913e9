"""A version of a fact, and the types that users give facts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any, Generic

from typing_extensions import TypeVar

from orchestrator.coordination.facts.rules import FactValue, fits
from orchestrator.errors import DefinitionError, shown
from orchestrator.limits import check_name
from orchestrator.saga.codec import ANY_JSON, Codec, codec_of

T = TypeVar("T", covariant=True, default=Any)


@dataclass(frozen=True)
class Fact(Generic[T]):
    """One version of a shared value. One that was never written has the value None, at version 0.

    `run_id` is that of a step that wrote it. It is also the input of a run that a trigger starts:
    `Saga("restock", input=Fact[Stock])`.
    """

    key: str
    value: T
    version: int
    at: datetime | None = None
    by: str | None = None
    run_id: str | None = None


class FactTypes:
    """The first pattern that fits a key gives its type."""

    def __init__(self, types: Mapping[str, Any] | None) -> None:
        if not isinstance(types, Mapping | None):
            raise DefinitionError(f"facts= takes a mapping of key patterns to types, not {shown(types)}.")
        self._codecs = {
            check_name(pattern, "A pattern in facts=", DefinitionError): codec_of(kind, f"Fact {pattern!r}")
            for pattern, kind in (types or {}).items()
        }

    def patterns(self) -> dict[str, bool]:
        """Each with whether its type refuses anything."""
        return {pattern: codec is not ANY_JSON for pattern, codec in self._codecs.items()}

    def encode(self, key: str, value: Any, max_bytes: int) -> FactValue:
        codec = self._codec(key)
        what = f"The value of fact {key!r}" + (", which has no type in facts=," if codec is None else "")
        return FactValue((codec or ANY_JSON).store(value, what, max_bytes), codec is not None)

    def decode(self, stored: Fact) -> Fact:
        """With a value that is the caller's own to change."""
        if not stored.version:
            return stored
        what = f"Version {stored.version} of fact {stored.key!r}"
        codec = self._codec(stored.key)
        return replace(stored, value=(codec.decode if codec else ANY_JSON.decode_foreign)(stored.value, what))

    def _codec(self, key: str) -> Codec | None:
        return next((codec for pattern, codec in self._codecs.items() if fits(key, pattern)), None)
