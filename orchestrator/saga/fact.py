"""This module defines `Fact`, a shared versioned value, and converts such values to and from JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any, Generic, NamedTuple

from typing_extensions import TypeVar

from orchestrator.errors import DefinitionError, short_repr
from orchestrator.limits import check_name
from orchestrator.saga.codec import ANY_JSON, Codec, codec_of

T = TypeVar("T", covariant=True, default=Any)


@dataclass(frozen=True)
class Fact(Generic[T]):
    """A `Fact` is one version of a shared value that is stored under a key.

    A fact that was never written has version 0 and the value None. If a step wrote this version, `run_id`
    names the step's run. A run that a `Trigger` starts when a fact changes gets the `Fact` as its input:
    `Saga("restock", input=Fact[Stock])`.
    """

    key: str
    value: T
    version: int
    at: datetime | None = None
    by: str | None = None
    run_id: str | None = None


class FactValue(NamedTuple):
    """A `FactValue` is the JSON to store for a shared fact (a versioned value under a key).

    `is_checked` is true if the writing application declared a type for the key, and so validated the value.
    """

    stored: Any
    is_checked: bool


def key_matches(key: str, pattern: str) -> bool:
    """Returns whether a shared value's key matches a pattern, in which only `*` is a wildcard."""
    return fnmatchcase(key, pattern.replace("[", "[[]").replace("?", "[?]"))


class FactTypes:
    """This class holds the types that an application declares in `facts=` for its shared versioned values.

    Each type is declared for a key pattern, and a key has the type of the first pattern that it matches.
    """

    def __init__(self, types: Mapping[str, Any] | None) -> None:
        if not isinstance(types, Mapping | None):
            raise DefinitionError(
                f"facts= takes a mapping of key patterns to types, not {short_repr(types)}."
            )
        self._codecs = {
            check_name(pattern, "A pattern in facts=", DefinitionError): codec_of(kind, f"Fact {pattern!r}")
            for pattern, kind in (types or {}).items()
        }

    def patterns(self) -> dict[str, bool]:
        """Returns each key pattern that has a declared value type, with False if that type is `Any`."""
        return {pattern: codec is not ANY_JSON for pattern, codec in self._codecs.items()}

    def encode(self, key: str, value: Any, max_bytes: int) -> FactValue:
        codec = self._codec(key)
        what = f"The value of fact {key!r}" + (", which has no type in facts=," if codec is None else "")
        return FactValue((codec or ANY_JSON).store(value, what, max_bytes), codec is not None)

    def decode(self, stored: Fact) -> Fact:
        """Returns a shared fact (a versioned value) with its JSON decoded to the type declared for its key.

        The decoded value is a new copy, which the caller may change.
        """
        if not stored.version:
            return stored
        what = f"Version {stored.version} of fact {stored.key!r}"
        codec = self._codec(stored.key)
        return replace(stored, value=(codec.decode if codec else ANY_JSON.decode_foreign)(stored.value, what))

    def _codec(self, key: str) -> Codec | None:
        return next((codec for pattern, codec in self._codecs.items() if key_matches(key, pattern)), None)
