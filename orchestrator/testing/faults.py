"""The faults that a proof injects, the places where it can, and how both are written and said."""

import re
from typing import Literal, NamedTuple, get_args
from urllib.parse import quote

from orchestrator.errors import InvalidInput, nearest

# In the order in which they are tried, which puts the simplest stories first.
Kind = Literal[
    "dies",
    "fails",
    "fails-after",
    "keeps-failing",
    "keeps-failing-after",
    "declines",
    "cancel",
    "last",
    "late",
    "late-fails",
]
KINDS: tuple[Kind, ...] = get_args(Kind)

_WORDS: dict[Kind, str] = {
    "dies": "the worker of {} dies after its effect, before that is recorded",
    "fails": "{} fails once, before its effect",
    "fails-after": "{} fails once, after its effect",
    "keeps-failing": "{} fails on every attempt, before its effect",
    "keeps-failing-after": "{} fails on every attempt, after its effect",
    "declines": "{} raises Permanent, before its effect",
    "cancel": "the run is cancelled during {}",
    "last": "{} finishes in another order: after all that can run beside it",
    "late": "{} stalls and loses its claim, and has its effect only after the undo has ended",
    "late-fails": "{} stalls and loses its claim, has its effect after the undo has ended, and then raises",
}

_ID = re.compile(r"(?=[\w-]*\d)[\w-]{16,}|\b\d+\b")


class Fault(NamedTuple):
    """`site` names one execution, or one checkpoint in it, in the same way in every scenario.

    `book.2/undo:hotel[3]#2@1` is the first checkpoint in the second execution of the compensation of item 3
    of step `hotel`, in the second child of step `book`.
    """

    kind: Kind
    site: str


Scenario = tuple[Fault, ...]


class Opening(NamedTuple):
    """A site that a scenario came to, and the faults that would make sense there.

    `step` is the same for all items and attempts. `is_retry`: its task has been executed before.
    `undoes_result`: it is a compensation of a step that completed.
    """

    site: str
    kinds: tuple[Kind, ...]
    step: str
    is_retry: bool
    undoes_result: bool


def escaped(name: str) -> str:
    return quote(name, safe="")


def without_ids(name: str) -> str:
    """Ids differ in each scenario, and numbers in each round of a loop."""
    return _ID.sub("*", name)


def in_words(fault: Fault, what: str) -> str:
    return _WORDS[fault.kind].format(what)


def written(saga: str, scenario: Scenario) -> str:
    return f"{escaped(saga)}: {', '.join(map(' '.join, scenario)) or 'no fault'}"


def read(text: object, saga: str) -> Scenario | None:
    """None if it is of another saga."""
    if not isinstance(text, str) or ": " not in text:
        raise InvalidInput(
            f"{text!r} is not a scenario. Copy it from a proof's last line, as in 'shop: dies pay'."
        )
    name, _, listed = text.strip().partition(": ")
    if name != escaped(saga):
        return None
    faults = []
    for each in [] if listed == "no fault" else listed.split(","):
        kind, _, site = each.strip().partition(" ")
        if kind not in KINDS:
            raise InvalidInput(f"The scenario {text!r} has an unknown fault, {kind!r}.{nearest(kind, KINDS)}")
        faults.append(Fault(kind, site.strip()))
    return tuple(faults)
