"""This module declares the arguments and flags that several commands share, and parses their values."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Argument, Option

from orchestrator import argument_parsing, durations
from orchestrator.cli.inputs import json_files
from orchestrator.errors import InvalidInput
from orchestrator.limits import DEFAULT_VALUE_BYTES, MAX_FILE_TO_VALUE
from orchestrator.textfiles import read_text

_JSON_SCALAR = re.compile(r"true|false|null|NaN|-?Infinity|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_LOCATION_DEFAULT = "Default: the location that the database last used."

App = Annotated[
    str, Argument(metavar="APP", help="Your application: a Python file, a module, or module:attribute.")
]
RunId = Annotated[str, Argument(metavar="RUN", help="The run's id.")]
Prefix = Annotated[
    str,
    Argument(metavar="[PREFIX]", help="Only those whose key or id starts with this.", show_default=False),
]

Db = Annotated[
    str | None,
    Option(
        metavar="URL",
        help="The database: a URL, or the path of a SQLite file. Default: the database of APP, if given, "
        "then ORCHESTRATOR_DB, then orchestrator.db.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Policies = Annotated[
    str | None,
    Option(metavar="FILE", help="A YAML or TOML file that sets retries, timeouts and circuit breakers."),
]
Archive = Annotated[
    str | None,
    Option(metavar="DIR", help=f"The folder or URL that holds compacted events. {_LOCATION_DEFAULT}"),
]
Artifacts = Annotated[
    str | None, Option(metavar="DIR", help=f"The folder or URL that holds large results. {_LOCATION_DEFAULT}")
]

Actor = Annotated[
    str | None,
    Option(metavar="NAME", help="Who is doing this, for the event log. Default: your user name."),
]
Reason = Annotated[str, Option(metavar="TEXT", help="Why you are doing this, for the event log.")]
ExpectedVersion = Annotated[
    int | None,
    Option(metavar="N", help="Act only if the version is still N, which means that nothing has changed."),
]
DespiteProgress = Annotated[
    bool,
    Option(
        "--despite-progress",
        help="Accept an old --expected-version if the run's tasks have only run, failed or escalated since.",
    ),
]
DryRun = Annotated[bool, Option("--dry-run", help="Show what would be done, and change nothing.")]
Timeout = Annotated[
    str | None, Option(metavar="DURATION", help="Stop waiting after this long, such as 30s, and exit with 1.")
]

All = Annotated[bool, Option("--all", help="Act on everything that matches the filters, instead of on ids.")]
SagaFilter = Annotated[str | None, Option("--saga", metavar="NAME", help="Filter by the saga's name.")]
StepFilter = Annotated[str | None, Option("--step", metavar="NAME", help="Filter by the step's name.")]
StatusFilter = Annotated[
    list[str] | None,
    Option("--status", metavar="STATUS", help="Filter by the run's status, such as escalated. Repeatable."),
]
LabelFilter = Annotated[
    list[str] | None,
    Option("--label", metavar="NAME=VALUE", help="Filter by a label of the run. Repeatable."),
]
Since = Annotated[
    str | None,
    Option(metavar="AGE|TIME", help="Leave out anything older than this: 2h, or 2026-03-01T09:30:00Z."),
]
Until = Annotated[
    str | None,
    Option(metavar="AGE|TIME", help="Leave out anything newer than this: 2h, or 2026-03-01T09:30:00Z."),
]

Limit = Annotated[int, Option(metavar="N", help="List at most this many.")]
AfterId = Annotated[str | None, Option(metavar="ID", help="Continue after this id, to get the next page.")]
AfterKey = Annotated[str | None, Option(metavar="KEY", help="Continue after this key, to get the next page.")]
Count = Annotated[bool, Option("--count", help="Print only how many there are.")]


def labels(pairs: list[str] | None) -> dict[str, str]:
    """Parses the values of `--label NAME=VALUE`."""
    return argument_parsing.pairs(pairs, "--label")


def duration(text: str | None, flag: str) -> float | None:
    """Parses a duration such as `30s` into seconds, or returns None if the flag was not given."""
    return None if text is None else durations.parse(text, flag)


def json_value(
    argument: str | None, max_value_bytes: int = DEFAULT_VALUE_BYTES, flag: str = "--input"
) -> Any:
    """Parses an argument that is either JSON or `@FILE`. Returns None if the argument was not given."""
    if argument is None:
        return None
    if argument.startswith("@"):
        path, max_bytes = argument[1:], MAX_FILE_TO_VALUE * max(max_value_bytes, DEFAULT_VALUE_BYTES)
        return json_files.parse_one(read_text(path, max_bytes, f"{max_bytes:,} bytes"), path)
    try:
        return json_files.parse_one(argument, flag)
    except InvalidInput as error:
        if not argument[:1].isalpha():
            raise
        hint = "Text needs JSON's quotes inside the shell's: '\"like this\"'. For a file, write @FILE."
        if argument.strip() in ("True", "False", "None"):
            hint = "JSON spells these values true, false and null."
        raise InvalidInput(f"{error} {hint}") from None


def json_or_text(text: str, flag: str) -> Any:
    """Parses an argument as JSON if it looks like JSON, and otherwise returns it as a string.

    Malformed JSON, such as an unclosed bracket, is rejected instead of being taken for a string.
    """
    if text.lstrip()[:1] in ("{", "[", '"') or _JSON_SCALAR.fullmatch(text):
        return json_files.parse_one(text, flag)
    return text


def named_values(pairs: list[str] | None, flag: str, *, last: bool = False) -> dict[str, Any]:
    """Parses `NAME=VALUE` arguments. A value is read as JSON if it looks like JSON, and otherwise as text.

    With `last`, the value follows the last `=`, so that a name may contain an `=`.
    """
    texts = argument_parsing.pairs(pairs, flag, last=last)
    return {name: json_or_text(text, f"{flag} {name}") for name, text in texts.items()}


def check_ids_or_filters(ids: Sequence[str], everything: bool, *filters: str | list[str] | None) -> None:
    """Checks that a bulk command has either ids, or else `--all` or filters.

    A command with none of these is rejected, so that a forgotten id never selects everything.
    """
    selects_by_filter = everything or any(each not in (None, []) for each in filters)
    if ids and selects_by_filter:
        raise InvalidInput("Give ids, or else --all and filters, but not both.")
    if not (ids or selects_by_filter):
        raise InvalidInput("Give one or more ids, or filters, or --all. --dry-run shows what would be done.")


def reject_unknown(*arguments: str) -> None:
    """Rejects a positional argument that looks like a flag.

    A command that takes negative numbers must call this, because Typer passes it unknown flags as arguments.
    """
    for argument in arguments:
        if re.match(r"--?[a-zA-Z]", argument):
            raise InvalidInput(f"No such option: {argument}. See --help.")


def check_despite_progress(despite_progress: bool, expected_version: int | None) -> None:
    """Refuses `--despite-progress` without the version that it relaxes, since nothing would be checked."""
    if despite_progress and expected_version is None:
        raise InvalidInput("--despite-progress needs --expected-version, the run's version when you read it.")
