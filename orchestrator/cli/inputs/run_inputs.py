"""This module turns the file that `--each` names into the input and the id of each run to start."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.app.start import StartRequest, within_limits
from orchestrator.cli.inputs import csv_files, json_files
from orchestrator.cli.inputs.csv_files import Conventions, columns_of, normalise_name
from orchestrator.errors import InvalidInput, LimitExceeded, did_you_mean
from orchestrator.limits import MAX_EACH_FILE_BYTES, MAX_EACH_FILE_PARTS, check_name
from orchestrator.textfiles import read_text

if TYPE_CHECKING:
    from orchestrator.saga.codec import Codec

_SEPARATORS = ",;|\t[{\n\r"
_FIELD = re.compile(r"\{([^{}]*)\}")


def read_requests(
    path: str, codec: "Codec", id_pattern: str | None, conventions: Conventions
) -> list[StartRequest]:
    """Returns the input and id of a run to start for each row of a CSV, JSON or JSON Lines file.

    `codec` describes the saga's input type. `id_pattern` is the template for the ids, from the flag `--id`.
    """
    text = read_text(path, MAX_EACH_FILE_BYTES, f"{MAX_EACH_FILE_BYTES:,} bytes. Split it")
    suffix = Path(path).suffix.lower()
    if not text.strip():
        raise InvalidInput(f"{path} is empty.")
    looks_like_json = suffix not in (".csv", ".tsv") and text.lstrip()[0] in "[{"
    if sum(map(text.count, _SEPARATORS)) > MAX_EACH_FILE_PARTS:
        # Every cell or value becomes a Python object, which takes many times its size in the file.
        raise LimitExceeded(
            f"{path} is too large: the limit is {MAX_EACH_FILE_PARTS:,} separators, brackets and line "
            "breaks. Split it."
        )
    rows: Iterable[tuple[int | None, Any]]
    if suffix in (".json", ".jsonl", ".ndjson") or looks_like_json:
        # A JSON Lines file that holds only a list is one row, unless the saga's input is an object.
        rows = json_files.parse_many(
            text, path, lines=suffix in (".jsonl", ".ndjson") and not columns_of(codec)
        )
    else:
        rows = csv_files.parse_rows(text, path, columns_of(codec), conventions)
    # Check the limits on all the rows before building a request for any.
    rows = list(within_limits(rows, f"rows of {path}"))
    requests, row_of_id = [], dict[str | None, str]()
    for number, (line, value) in enumerate(rows, 1):
        what = f"{path} row {number}" + (f" (line {line})" if line else "")
        run_id = None if id_pattern is None else _run_id(id_pattern, number, value, what)
        if run_id is not None and row_of_id.setdefault(run_id, what) != what:
            raise InvalidInput(f"{row_of_id[run_id]} and {what} would both have the id {run_id!r}.")
        requests.append(StartRequest(value, run_id, what))
    return requests


def _run_id(pattern: str, number: int, row: Any, what: str) -> str:
    """Returns the run id for one row of an input file: `pattern` with each `{field}` filled in from the row.

    A pattern without any `{field}` gets the row's number appended.
    """
    fields = {normalise_name(name): value for name, value in row.items()} if isinstance(row, Mapping) else {}

    def field(match: re.Match[str]) -> str:
        value = fields.get(normalise_name(match[1]))
        if value is None or value == "":
            hint = "" if normalise_name(match[1]) in fields or not fields else did_you_mean(match[1], row)
            raise InvalidInput(f"{what} has no value in field {match[1]!r}, which --id uses.{hint}")
        return str(value)

    run_id = _FIELD.sub(field, pattern) if _FIELD.search(pattern) else f"{pattern}-{number}"
    return check_name(run_id, f"The id of {what}")
