"""Checks a policy document, key by key.

No two settings share a name, so `retry_policy` and `circuit_breaker` are only headings. That is why a paste
which has lost its indentation still says the same.

MERGED: Reads YAML, TOML or a mapping as one tree, in which each entry knows its line and each value is text.
"""

import math
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias, get_args

import yaml

from orchestrator import durations
from orchestrator.errors import InvalidInput, LimitExceeded, nearest
from orchestrator.events.plan import Backoff, Plan, WhenOpen
from orchestrator.limits import MAX_COUNT, MAX_STEPS, check_choice, check_int, check_name
from orchestrator.saga.policies import Policies, PolicyScope
from orchestrator.textfiles import read_text
from orchestrator.value_size import is_printable

MAX_CHARS = 1_000_000
_MAX_DEPTH = 10
_MAX_ENTRIES = 200_000
_MAX_MERGES = 100
_MAX_KEYS = 2 * MAX_STEPS
# With each alias, or each shared part of a mapping, written out.
_MAX_EXPANDED_CHARS = 4 * MAX_CHARS
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
# `[table]` or `key = value`, before any line that has a colon.
_LOOKS_LIKE_TOML = re.compile(r"(?:\s|#.*+)*+(\[|[\w.\"'-]+\s*=)")
# tomllib's time and memory grow with the square of a dotted key's parts.
_ENDLESS_KEY = re.compile(
    r"""(?m)(?:^|[\[{,])(?:[ \t]*+(?:[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+')[ \t]*+\.){100}"""
)
_MAX_SEARCHED_CHARS = 2 * MAX_CHARS


@dataclass(frozen=True, slots=True)
class DocumentEntry:
    """`value` is None where it is left empty. `place` says where it stands, for an error."""

    key: str
    value: "list[DocumentEntry] | str | None"
    place: Callable[[], str]

    def refusal(self, problem: str) -> InvalidInput:
        return InvalidInput(f"{self.place()}: {problem}")


def from_file(path: str) -> list[DocumentEntry]:
    # In UTF-32, with a mark.
    text = read_text(path, 4 * MAX_CHARS + 4, f"{MAX_CHARS:,} characters", "Save it as YAML or TOML text.")
    if len(text) > MAX_CHARS:
        raise LimitExceeded(f"{path} has {len(text):,} characters; the limit is {MAX_CHARS:,}.")
    has_tabs, text = "\n\t" in text, _as_typed(text)
    suffix = Path(path).suffix.lower()
    try:
        if suffix == ".toml" or (suffix not in (".yaml", ".yml") and _LOOKS_LIKE_TOML.match(text)):
            return _from_toml(path, text)
        root = yaml.compose(text, _BoundedLoader)
        return [] if root is None or root.tag == _NULL else _Yaml(path).entries(root, 0)
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"{path} is not valid TOML: {error}.") from None
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces or with tabs, not both." if has_tabs else ""
        raise InvalidInput(f"{path}{line} is not valid YAML: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        number = text.count("\n", 0, error.position) + 1
        raise InvalidInput(f"{path} line {number} is not valid YAML: {error.reason}.") from None
    except (RecursionError, OverflowError, ValueError) as error:
        raise InvalidInput(f"{path} cannot be read: {error}.") from None


def from_mapping(data: Mapping[str, Any]) -> list[DocumentEntry]:
    if not is_printable(data, _MAX_EXPANDED_CHARS):
        raise LimitExceeded("policies is too large or too deeply nested to be a policy.")
    return _entries(data, (), lambda keys: f"policies, at {'.'.join(keys)}")


def _from_toml(path: str, text: str) -> list[DocumentEntry]:
    if endless := _ENDLESS_KEY.search(text):
        number = text.count("\n", 0, endless.end()) + 1
        raise InvalidInput(f"{path} line {number}: this is nested too deeply to be a policy.")
    return _entries(tomllib.loads(text), (), partial(_place_in_toml, path, text))


def _as_typed(text: str) -> str:
    """Without what a paste brings: a Markdown fence, and the tabs and no-break spaces that YAML refuses."""
    text = re.sub("\r\n?", "\n", text).replace("\xa0", " ")
    text = re.sub(r"(?m)^[ \t]*```\w*[ \t]*$", "", text)
    return re.sub(r"(?m)^[ \t]+|(?<=:)\t+|(?<![ \t])[ \t]+$", lambda blank: blank[0].expandtabs(4), text)


def _entries(
    data: Mapping[Any, Any], keys: tuple[str, ...], place: Callable[[tuple[str, ...]], str]
) -> list[DocumentEntry]:
    if len(keys) > _MAX_DEPTH:
        raise InvalidInput(f"{place(keys)}: this is nested too deeply to be a policy.")
    found = []
    for key, value in data.items():
        here = (*keys, str(key))
        if isinstance(value, list | tuple):
            raise InvalidInput(f"{place(here)}: {key} needs one value, or settings under it, and not a list.")
        try:
            content = _entries(value, here, place) if isinstance(value, Mapping) else _text(value)
        except ValueError:
            raise InvalidInput(f"{place(here)}: this number has too many digits.") from None
        found.append(DocumentEntry(here[-1], content, partial(place, here)))
    return found


def _text(value: object) -> str | None:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, float):
        return f"{value:f}".rstrip("0").rstrip(".")
    return None if value is None else str(value)


def _place_in_toml(path: str, text: str, keys: tuple[str, ...]) -> str:
    """The parser gives no lines, so this finds the shortest beginning of the file that has the key."""
    lines, searched = text.split("\n"), 0
    for number, line in enumerate(lines, 1):
        if keys[-1] not in line or line.lstrip().startswith("#"):
            continue
        beginning = "\n".join(lines[:number])
        if (searched := searched + len(beginning)) > _MAX_SEARCHED_CHARS:
            break
        try:
            data: Any = tomllib.loads(beginning)
            for key in keys:
                data = data[key]
        except (tomllib.TOMLDecodeError, LookupError, TypeError):
            continue
        return f"{path} line {number}"
    return f"{path}, at {'.'.join(keys)}"


class _BoundedLoader(yaml.SafeLoader):
    """Stops at shapes that no policy has. PyYAML's time for each token grows with the open brackets."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        # A list can only be one of merges.
        most = _MAX_MERGES if isinstance(parent, yaml.SequenceNode) else _MAX_KEYS
        if parent is not None and len(parent.value) >= most:
            problem = f"it has more than {most:,} entries in one place"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=parent.start_mark)
        return super().compose_node(parent, index)

    def fetch_flow_collection_start(self, token: Any) -> None:
        if self.flow_level > 2 * _MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem="it is nested too deeply", problem_mark=self.get_mark())
        super().fetch_flow_collection_start(token)


class _Yaml:
    """From nodes, so no tag builds an object, and a step named `no` or `010` stays text."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._count = self._chars = 0

    def entries(self, node: yaml.Node, depth: int) -> list[DocumentEntry]:
        if not isinstance(node, yaml.MappingNode):
            raise InvalidInput(f"{self._place(node)}: expected settings, each as `key: value`.")
        self._count += len(node.value) + 1
        self._chars += sum(len(each.value) for pair in node.value for each in pair)
        # Aliases can make a small file endless.
        if depth > _MAX_DEPTH or self._count > _MAX_ENTRIES or self._chars > _MAX_EXPANDED_CHARS:
            raise InvalidInput(f"{self._place(node)}: this is too large or too deeply nested to be a policy.")
        merged, own = dict[str, DocumentEntry](), []
        for key, value in node.value:
            if key.tag == _MERGE:
                for part in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                    merged |= {entry.key: entry for entry in self.entries(part, depth + 1)}
                continue
            if not isinstance(key, yaml.ScalarNode):
                raise InvalidInput(f"{self._place(key)}: expected the name of a setting.")
            scalar = isinstance(value, yaml.ScalarNode)
            content = (
                None if value.tag == _NULL else value.value if scalar else self.entries(value, depth + 1)
            )
            own.append(DocumentEntry(key.value, content, partial(self._place, key)))
        overridden = {entry.key for entry in own}
        return [*(entry for entry in merged.values() if entry.key not in overridden), *own]

    def _place(self, node: yaml.Node) -> str:
        return f"{self._path} line {node.start_mark.line + 1}"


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
        entries = from_mapping(source)
    elif isinstance(source, str | os.PathLike):
        entries = from_file(os.fspath(source))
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


def _scope(entries: list[DocumentEntry], nested: str | None) -> tuple[PolicyScope, list[DocumentEntry]]:
    """Also gives what stands under the key `nested`."""
    scope, within = PolicyScope(), list[DocumentEntry]()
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


def _set(
    scope: PolicyScope, entry: DocumentEntry, sections: list[str], prefix: str, others: list[str]
) -> None:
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


def _section(entry: DocumentEntry) -> list[DocumentEntry]:
    if not isinstance(entry.value, list):
        raise entry.refusal(f"{entry.key!r} needs settings under it, indented further than it is.")
    return entry.value


def _distinct(entries: list[DocumentEntry]) -> Iterator[DocumentEntry]:
    seen = set()
    for entry in entries:
        if entry.key in seen:
            raise entry.refusal(f"{entry.key!r} appears twice.")
        seen.add(entry.key)
        yield entry


def _check_known(entry: DocumentEntry, what: str, known: set[str]) -> None:
    if known and entry.key not in known:
        hint = nearest(entry.key, known) or f" There are: {', '.join(sorted(known)[:20])}."
        raise entry.refusal(f"there is no {what} named {entry.key!r}.{hint}")
