"""Reads the values of flags that have a form of their own."""

import re
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Generic, NamedTuple, TypeVar

from orchestrator import durations
from orchestrator.errors import InvalidInput

F = TypeVar("F", bound=tuple[Any, ...])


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
    found: dict[str, str] = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise InvalidInput(f"--label {pair!r} is not of the form NAME=VALUE.")
        if found.setdefault(name, value) != value:
            raise InvalidInput(f"--label {name!r} is given two values.")
    return found


def version_or_time(text: str) -> int | datetime:
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else _time(text, "--at", "a version")


def age_or_time(text: str) -> float | datetime:
    try:
        return durations.parse(text, "--since")
    except InvalidInput:
        return _time(text, "--since", "an age such as 2h")


def _time(text: str, flag: str, other: str) -> datetime:
    try:
        return datetime.fromisoformat(text.strip().replace(" UTC", "Z"))
    except ValueError:
        raise InvalidInput(
            f"{flag} {text!r} is not {other}, or a time such as 2026-03-01T09:30:00Z."
        ) from None
