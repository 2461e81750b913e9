"""Reads the values of flags that have a form of their own."""

import re
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from orchestrator import durations, parsing
from orchestrator.cli.inputs import json_files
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
    until: str | None = None

    def keywords(self) -> dict[str, Any]:
        since = parsing.age_or_time(self.since, "--since")
        until = parsing.age_or_time(self.until, "--until")
        read = {"status": self.status or None, "labels": labels(self.labels), "since": since, "until": until}
        return self._asdict() | read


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
    return parsing.pairs(pairs, "--label")


def named(pairs: list[str] | None, flag: str, *, last: bool = False) -> dict[str, Any]:
    """Each value is read as a `choice`. With `last`, it follows the last `=`, so that a name may have one."""
    return {
        name: choice(text, f"{flag} {name}") for name, text in parsing.pairs(pairs, flag, last=last).items()
    }


def choice(text: str, what: str) -> Any:
    """JSON, or else text. What only looks like JSON is refused, and not taken for text."""
    if text.lstrip()[:1] in ("{", "[", '"') or _SCALAR.fullmatch(text):
        return json_files.one(text, what)
    return text


def timeout(text: str | None) -> float | None:
    return None if text is None else durations.parse(text, "--timeout")


def refuse_unknown(words: list[str]) -> None:
    """For the arguments of a command that lets unknown options through, to take negative numbers."""
    for word in words:
        if re.match(r"--?[a-zA-Z]", word):
            raise InvalidInput(f"No such option: {word}. See --help.")
