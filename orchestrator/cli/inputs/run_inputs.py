"""Turns `--input` and `--each` into the runs to start."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from orchestrator.app.start import StartRequest, within_limits
from orchestrator.cli.inputs import csv_files, json_files
from orchestrator.cli.inputs.csv_files import Conventions, columns_of, key_of
from orchestrator.errors import InvalidInput, LimitExceeded, nearest
from orchestrator.limits import (
    DEFAULT_VALUE_BYTES,
    MAX_EACH_FILE_BYTES,
    MAX_EACH_FILE_PARTS,
    MAX_FILE_TO_VALUE,
    check_name,
)
from orchestrator.saga.codec import Codec
from orchestrator.textfiles import read_text

_SEPARATORS = ",;|\t[{\n\r"
_FIELD = re.compile(r"\{([^{}]*)\}")


def single(argument: str | None, max_value_bytes: int = DEFAULT_VALUE_BYTES, flag: str = "--input") -> Any:
    if argument is None:
        return None
    if argument.startswith("@"):
        most = MAX_FILE_TO_VALUE * max(max_value_bytes, DEFAULT_VALUE_BYTES)
        return json_files.one(read_text(argument[1:], most, f"{most:,} bytes"), argument[1:])
    try:
        return json_files.one(argument, flag)
    except InvalidInput as error:
        if not argument[:1].isalpha():
            raise
        hint = "Text needs JSON's quotes inside the shell's: '\"like this\"'. For a file, write @FILE."
        raise InvalidInput(f"{error} {hint}") from None


def each(path: str, codec: Codec, id_pattern: str | None, conventions: Conventions) -> list[StartRequest]:
    text = read_text(path, MAX_EACH_FILE_BYTES, f"{MAX_EACH_FILE_BYTES:,} bytes. Split it")
    suffix = Path(path).suffix.lower()
    if not text.strip():
        raise InvalidInput(f"{path} is empty.")
    looks_like_json = suffix not in (".csv", ".tsv") and text.lstrip()[0] in "[{"
    if sum(map(text.count, _SEPARATORS)) > MAX_EACH_FILE_PARTS:
        # Each becomes an object, at many times its size in the file.
        raise LimitExceeded(
            f"{path} is too large: the limit is {MAX_EACH_FILE_PARTS:,} separators, brackets and line "
            "breaks. Split it."
        )
    rows: Iterable[tuple[int | None, Any]]
    if suffix in (".json", ".jsonl", ".ndjson") or looks_like_json:
        # A line that is a list is one row, unless the rows are known to be objects.
        rows = json_files.many(text, path, lines=suffix in (".jsonl", ".ndjson") and not columns_of(codec))
    else:
        rows = csv_files.rows(text, path, columns_of(codec), conventions)
    # All rows first, so that too many are refused before more is made of each.
    rows = list(within_limits(rows, f"rows of {path}"))
    entries, places = [], dict[str | None, str]()
    for number, (line, value) in enumerate(rows, 1):
        what = f"{path} row {number}" + (f" (line {line})" if line else "")
        run_id = None if id_pattern is None else _run_id(id_pattern, number, value, what)
        if run_id is not None and places.setdefault(run_id, what) != what:
            raise InvalidInput(f"{places[run_id]} and {what} would both have the id {run_id!r}.")
        entries.append(StartRequest(value, run_id, what))
    return entries


def _run_id(pattern: str, number: int, row: Any, what: str) -> str:
    fields = {key_of(name): value for name, value in row.items()} if isinstance(row, Mapping) else {}

    def field(match: re.Match[str]) -> str:
        value = fields.get(key_of(match[1]))
        if value is None or value == "":
            hint = "" if key_of(match[1]) in fields or not fields else nearest(match[1], row)
            raise InvalidInput(f"{what} has no value in field {match[1]!r}, which --id uses.{hint}")
        return str(value)

    run_id = _FIELD.sub(field, pattern) if _FIELD.search(pattern) else f"{pattern}-{number}"
    return check_name(run_id, f"The id of {what}")
