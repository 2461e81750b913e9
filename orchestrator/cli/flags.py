"""Reads the values of flags that have a form of their own."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, NamedTuple, TypeVar

from orchestrator import durations
from orchestrator.cli.inputs import documents
from orchestrator.errors import InvalidInput

F = TypeVar("F", bound=tuple[Any, ...])

_SCALAR = re.compile(r"true|false|null|NaN|-?Infinity|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")


class Selection(NamedTuple):
    """The flags that pick runs."""

    status: list[str] | None
    saga: str | None
    labels: list[str] | None
    since: str | None
    waiting_for: str | None = None
    parent: str | None = None

    def keywords(self) -> dict[str, Any]:
        since = None if self.since is None else age_or_time(self.since)
        return self._asdict() | {"status": self.status or None, "labels": labels(self.labels), "since": since}


@dataclass(frozen=True)
class Choice(Generic[F]):
    """What a bulk action is for: these ids, or all that match. Nobody means everything by leaving ids out."""

    ids: list[str]
    everything: bool
    filters: F

    def __post_init__(self) -> None:
        filtered = any(each not in (None, []) for each in self.filters)
        if self.ids and (self.everything or filtered):
            raise InvalidInput("Give ids, or else --all and filters, but not both.")
        if not (self.ids or self.everything or filtered):
            raise InvalidInput(
                "Give one or more ids, or filters, or --all. --dry-run shows what would be done."
            )


def labels(pairs: list[str] | None) -> dict[str, str]:
    return _pairs(pairs, "--label", last=False)


def named(pairs: list[str] | None, flag: str, *, last: bool = False) -> dict[str, Any]:
    """Each value is read as a `choice`. With `last`, it follows the last `=`, so that a name may have one."""
    return {name: choice(text, f"{flag} {name}") for name, text in _pairs(pairs, flag, last=last).items()}


def choice(text: str, what: str) -> Any:
    """JSON, or else text. What only looks like JSON is refused, and not taken for text."""
    if text.lstrip()[:1] in ("{", "[", '"') or _SCALAR.fullmatch(text):
        return documents.one(text, what)
    return text


def timeout(text: str | None) -> float | None:
    return None if text is None else durations.parse(text, "--timeout")


def refuse_unknown(words: list[str]) -> None:
    """For the arguments of a command that lets unknown options through, to take negative numbers."""
    for word in words:
        if re.match(r"--?[a-zA-Z]", word):
            raise InvalidInput(f"No such option: {word}. See --help.")


def _pairs(pairs: list[str] | None, flag: str, *, last: bool) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in pairs or ():
        name, equals, value = pair.rpartition("=") if last else pair.partition("=")
        if not equals:
            raise InvalidInput(f"{flag} {pair!r} is not of the form NAME=VALUE.")
        if found.setdefault(name, value) != value:
            raise InvalidInput(f"{flag} {name!r} is given two values.")
    return found


def point(text: str | None, flag: str) -> int | datetime | None:
    if text is None:
        return None
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else time(text, flag, "a version, or ")


def age_or_time(text: str, flag: str = "--since") -> float | datetime:
    try:
        return durations.parse(text, flag)
    except InvalidInput:
        return time(text, flag, "an age such as 2h, or ")


def time(text: str, flag: str, other: str = "") -> datetime:
    try:
        return datetime.fromisoformat(text.strip().replace(" UTC", "Z"))
    except ValueError:
        raise InvalidInput(f"{flag} {text!r} is not {other}a time such as 2026-03-01T09:30:00Z.") from None
