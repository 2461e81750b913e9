"""This module parses a policy file, in YAML or TOML, or a mapping, into one tree of entries.

Every value in the tree is text, and every entry knows its line, so that an error can point to it.
"""

import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from orchestrator.errors import InvalidInput, LimitExceeded
from orchestrator.limits import MAX_POLICY_CHARS, MAX_STEPS
from orchestrator.textfiles import read_text
from orchestrator.value_size import is_printable

_MAX_DEPTH = 10
_MAX_ENTRIES = 200_000
_MAX_MERGES = 100
_MAX_KEYS = 2 * MAX_STEPS
# The limit on the size once every YAML alias, or every shared part of a mapping, is written out.
_MAX_EXPANDED_CHARS = 4 * MAX_POLICY_CHARS
# The most text that `_place_in_toml` may parse while it looks for a key's line.
_MAX_SEARCHED_CHARS = 2 * MAX_POLICY_CHARS
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
# Matches a file whose first line, after any comments, is `[table]` or `key = value`.
_LOOKS_LIKE_TOML = re.compile(r"(?:\s|#.*+)*+(\[|[\w.\"'-]+\s*=)")
# Matches a dotted key of over 100 parts. tomllib needs quadratic time and memory for the parts of a key.
_OVERLONG_DOTTED_KEY = re.compile(
    r"""(?m)(?:^|[\[{,])(?:[ \t]*+(?:[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+')[ \t]*+\.){100}"""
)


@dataclass(frozen=True, slots=True, eq=False)
class PolicyEntry:
    """A `PolicyEntry` is one key of a policy file, with its text or the entries under it.

    `value` is None if the key has no value. `place` returns the file and line, for an error message.
    """

    key: str
    value: "list[PolicyEntry] | str | None"
    place: Callable[[], str]

    def refusal(self, problem: str) -> InvalidInput:
        return InvalidInput(f"{self.place()}: {problem}")


def from_file(path: str) -> list[PolicyEntry]:
    # The byte limit is the size of the longest allowed text in UTF-32, with a byte order mark.
    text = read_text(
        path, 4 * MAX_POLICY_CHARS + 4, f"{MAX_POLICY_CHARS:,} characters", "Save it as YAML or TOML text."
    )
    if len(text) > MAX_POLICY_CHARS:
        raise LimitExceeded(f"{path} has {len(text):,} characters; the limit is {MAX_POLICY_CHARS:,}.")
    has_tabs, text = "\n\t" in text, _without_paste_damage(text)
    suffix = Path(path).suffix.lower()
    try:
        if suffix == ".toml" or (suffix not in (".yaml", ".yml") and _LOOKS_LIKE_TOML.match(text)):
            return _from_toml(path, text)
        root = yaml.compose(text, _BoundedLoader)
        return [] if root is None or root.tag == _NULL else _YamlReader(path).entries(root, 0)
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


def from_mapping(data: Mapping[str, Any]) -> list[PolicyEntry]:
    if not is_printable(data, _MAX_EXPANDED_CHARS):
        raise LimitExceeded("policies is too large or too deeply nested to be a policy.")
    return _entries(data, (), lambda keys: f"policies, at {'.'.join(keys)}")


def _from_toml(path: str, text: str) -> list[PolicyEntry]:
    if endless := _OVERLONG_DOTTED_KEY.search(text):
        number = text.count("\n", 0, endless.end()) + 1
        raise InvalidInput(f"{path} line {number}: this is nested too deeply to be a policy.")
    return _entries(tomllib.loads(text), (), partial(_place_in_toml, path, text))


def _without_paste_damage(text: str) -> str:
    """Removes what pasting often adds and YAML refuses: a Markdown fence, tabs and no-break spaces."""
    text = re.sub("\r\n?", "\n", text).replace("\xa0", " ")
    text = re.sub(r"(?m)^[ \t]*```\w*[ \t]*$", "", text)
    return re.sub(r"(?m)^[ \t]+|(?<=:)\t+|(?<![ \t])[ \t]+$", lambda blank: blank[0].expandtabs(4), text)


def _entries(
    data: Mapping[Any, Any], keys: tuple[str, ...], place: Callable[[tuple[str, ...]], str]
) -> list[PolicyEntry]:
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
        found.append(PolicyEntry(here[-1], content, partial(place, here)))
    return found


def _text(value: object) -> str | None:
    if isinstance(value, timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, float):
        return f"{value:f}".rstrip("0").rstrip(".")
    return None if value is None else str(value)


def _place_in_toml(path: str, text: str, keys: tuple[str, ...]) -> str:
    """Finds a key's line, which tomllib does not report, by parsing ever longer beginnings of the file."""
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
    """This YAML loader refuses very deep or very long collections, which would make PyYAML very slow."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        # The only list that a policy file can have is a list of merges, as in `<<: [*a, *b]`.
        most = _MAX_MERGES if isinstance(parent, yaml.SequenceNode) else _MAX_KEYS
        if parent is not None and len(parent.value) >= most:
            problem = f"it has more than {most:,} entries in one place"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=parent.start_mark)
        return super().compose_node(parent, index)

    def fetch_flow_collection_start(self, token: Any) -> None:
        if self.flow_level > 2 * _MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem="it is nested too deeply", problem_mark=self.get_mark())
        super().fetch_flow_collection_start(token)


class _YamlReader:
    """This class builds a policy file's entries directly from YAML's syntax tree.

    So no YAML tag can create a Python object, and a name like `no` stays text instead of becoming False.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._count = self._chars = 0

    def entries(self, node: yaml.Node, depth: int) -> list[PolicyEntry]:
        if not isinstance(node, yaml.MappingNode):
            raise InvalidInput(f"{self._place(node)}: expected settings, each as `key: value`.")
        self._count += len(node.value) + 1
        self._chars += sum(len(each.value) for pair in node.value for each in pair)
        # Through aliases, a small file can expand without end.
        if depth > _MAX_DEPTH or self._count > _MAX_ENTRIES or self._chars > _MAX_EXPANDED_CHARS:
            raise InvalidInput(f"{self._place(node)}: this is too large or too deeply nested to be a policy.")
        merged, own = dict[str, PolicyEntry](), []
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
            own.append(PolicyEntry(key.value, content, partial(self._place, key)))
        overridden = {entry.key for entry in own}
        return [*(entry for entry in merged.values() if entry.key not in overridden), *own]

    def _place(self, node: yaml.Node) -> str:
        return f"{self._path} line {node.start_mark.line + 1}"
