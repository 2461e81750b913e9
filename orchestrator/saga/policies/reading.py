"""Checks a policy document, key by key.

No two settings share a name, so `retry_policy` and `circuit_breaker` are only headings. That is why a paste
which has lost its indentation still says the same.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias, get_args

from orchestrator import durations
from orchestrator.errors import InvalidInput, nearest
from orchestrator.events.plan import Backoff, Plan, WhenOpen
from orchestrator.limits import MAX_COUNT, check_choice, check_int, check_name
from orchestrator.saga.policies import documents
from orchestrator.saga.policies.applying import Policies, Scope
from orchestrator.saga.policies.documents import Entry

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_HEADINGS = ("retry_policy", "circuit_breaker")


def _count(text: str, key: str) -> int:
    return check_int(int(text) if text.isdecimal() and len(text) < 20 else text, key, 1, MAX_COUNT)


def _flag(text: str, key: str) -> bool:
    return _TRUTH[text.lower() if text.lower() in _TRUTH else check_choice(text, key, ("true", "false"))]


def _delay(text: str, key: str) -> float:
    bare = not text[-1:].isalpha() and key.endswith("_ms")
    return durations.parse(text, key) / (1000 if bare else 1)


def _period(text: str, key: str) -> float:
    return durations.seconds(_delay(text, key), key, zero=False)


def _timeout(text: str, key: str) -> float | None:
    return None if text.lower() == "none" else _period(text, key)


# Key -> its section, its field there, and how its text is read.
_SETTINGS: dict[str, tuple[str, str, Callable[[str, str], Any]]] = {
    "max_attempts": ("retry", "max_attempts", _count),
    "backoff": ("retry", "backoff", lambda text, key: check_choice(text.lower(), key, get_args(Backoff))),
    "initial_delay": ("retry", "initial_delay", _delay),
    "max_delay": ("retry", "max_delay", _delay),
    "jitter": ("retry", "jitter", _flag),
    "timeout": ("action", "timeout", _timeout),
    "run_timeout": ("run", "timeout", _timeout),
    "name": ("breaker", "name", check_name),
    "enabled": ("breaker", "enabled", _flag),
    "failure_threshold": ("breaker", "failure_threshold", _count),
    "recovery_timeout": ("breaker", "recovery_timeout", _period),
    "when_open": (
        "breaker",
        "when_open",
        lambda text, key: check_choice(text.lower(), key, get_args(WhenOpen)),
    ),
}
_SETTINGS |= {f"{key}_ms": each for key, each in _SETTINGS.items() if each[2] in (_delay, _period, _timeout)}


def read_policies(source: Source, plans: Sequence[Plan]) -> Policies:
    """Names are checked against `plans`, unless there are none."""
    if isinstance(source, Mapping):
        entries = documents.from_mapping(source)
    elif isinstance(source, str | os.PathLike):
        entries = documents.from_file(os.fspath(source))
    else:
        raise InvalidInput(f"policies must be a file's path or a mapping, not {type(source).__name__}.")
    steps: dict[str, set[str]] = {}
    for plan in plans:
        steps.setdefault(plan.saga, set()).update(step.name for step in plan.steps)
    everything, sagas = _scope(entries, "sagas")
    for saga in sagas:
        _check_known(saga, "saga", set(steps))
        own, named = _scope(_section(saga), "steps")
        everything.within[saga.key] = own
        for step in named:
            _check_known(step, f"step of saga {saga.key!r}", steps.get(saga.key, set()))
            own.within[step.key] = _scope(_section(step), None)[0]
    return Policies(everything)


def _scope(entries: list[Entry], nested: str | None) -> tuple[Scope, list[Entry]]:
    """Also gives what stands under the key `nested`."""
    scope, within = Scope(), list[Entry]()
    sections = ["retry", "action", "breaker", *(["run"] if nested else [])]
    for entry in _distinct(entries):
        if entry.key == nested:
            within = list(_distinct(_section(entry)))
        elif entry.key == "compensation":
            for inner in _distinct(_section(entry)):
                _set(scope, inner, ["retry", "action"], "undo_", [])
        else:
            _set(scope, entry, sections, "", ["compensation", *filter(None, [nested])])
    return scope, within


def _set(scope: Scope, entry: Entry, sections: list[str], prefix: str, others: list[str]) -> None:
    headings = _HEADINGS if "breaker" in sections else _HEADINGS[:1]
    if entry.key in headings:
        if isinstance(entry.value, str):
            raise entry.refusal(f"{entry.key} is a heading, so its settings go on the lines below it.")
        if entry.key == "circuit_breaker":
            scope.settings.setdefault("breaker", {})
        for inner in _distinct(entry.value or []):
            # Under a breaker, a bare `timeout` would be taken for its recovery time, and must not pass.
            _set(scope, inner, ["breaker"] if entry.key == "circuit_breaker" else sections, prefix, [])
        return
    known = [key for key, (section, _, _) in _SETTINGS.items() if section in sections]
    if "breaker" not in scope.settings:
        # These two say nothing of a breaker by themselves.
        known = [key for key in known if key not in ("name", "enabled")]
    if entry.key not in known:
        valid = [*known, *headings, *others]
        hint = nearest(entry.key, [key for key in valid if key != entry.key])
        listed = f" Those are: {', '.join(key for key in valid if not key.endswith('_ms'))}."
        raise entry.refusal(f"{entry.key!r} is not a key that can stand here.{hint or listed}")
    section, name, read = _SETTINGS[entry.key]
    settings = scope.settings.setdefault(prefix + section, {})
    if name in settings:
        raise entry.refusal(f"{entry.key} is set twice.")
    if not isinstance(entry.value, str):
        raise entry.refusal(f"{entry.key} needs one value.")
    try:
        settings[name] = read(entry.value.strip(), entry.key)
    except InvalidInput as error:
        raise entry.refusal(str(error)) from None
    if settings.get("initial_delay", 0) > settings.get("max_delay", math.inf):
        raise entry.refusal("initial_delay is longer than max_delay.")


def _section(entry: Entry) -> list[Entry]:
    if not isinstance(entry.value, list):
        raise entry.refusal(f"{entry.key!r} needs settings under it, indented further than it is.")
    return entry.value


def _distinct(entries: list[Entry]) -> Iterator[Entry]:
    seen = set()
    for entry in entries:
        if entry.key in seen:
            raise entry.refusal(f"{entry.key!r} appears twice.")
        seen.add(entry.key)
        yield entry


def _check_known(entry: Entry, what: str, known: set[str]) -> None:
    if known and entry.key not in known:
        hint = nearest(entry.key, known) or f" There are: {', '.join(sorted(known)[:20])}."
        raise entry.refusal(f"there is no {what} named {entry.key!r}.{hint}")
