"""Reads CSV: finds the separator and the header, and matches headers to the input's fields."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from orchestrator.cli import terminal
from orchestrator.cli.inputs import cells
from orchestrator.cli.inputs.cells import Conventions
from orchestrator.cli.inputs.columns import Column, key_of
from orchestrator.errors import InvalidInput
from orchestrator.limits import MAX_VALUE_BYTES

_SEPARATORS = ",;\t|"
_ROWS_SEARCHED = 50
# Lines as `open(newline="")` gives them. A StringIO would copy the text at four bytes a character.
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]++")


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def width(self) -> int:
        return sum(map(bool, self.cells))


def rows(
    text: str, path: str, columns: dict[str, Column], conventions: Conventions
) -> Iterator[tuple[int | None, dict[str, Any]]]:
    csv.field_size_limit(MAX_VALUE_BYTES)
    separator, header = _find_header(text, path, columns)
    layout = _layout(header, path, columns)
    conventions = replace(conventions, semicolons=separator == ";")
    count, nullable = 0, [each.name for each in layout if each and each.required and "null" in each.kinds]
    for row in _split(text, separator, path, header.line):
        # Files that were joined repeat their header.
        if row.line > header.line and (row.cells != header.cells or row.width == 1):
            count += 1
            record = _record(row, layout, conventions, f"{path} row {count} (line {row.line})")
            yield row.line, record | {name: None for name in nullable if name not in record}


def _split(text: str, separator: str, path: str, first: int = 1, *, strict: bool = True) -> Iterator[_Row]:
    """The rows that are not empty, from line `first`. An unclosed quote would swallow the rows after it."""
    lines = islice((line[0] for line in _LINE.finditer(text)), first - 1, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = first
    try:
        for raw in reader:
            row = _Row(line, [cell.strip() for cell in raw])
            line = reader.line_num + first
            if row.width:
                yield row
    except csv.Error as error:
        raise InvalidInput(
            f"{path} line {line} has a quote out of place or never closed ({error})."
        ) from None


def _find_header(text: str, path: str, columns: dict[str, Column]) -> tuple[str, _Row]:
    """The row that names the most fields. For a type without fields, the first row of the usual width."""
    best: tuple[tuple[int, int], str, _Row] | None = None
    for separator in _SEPARATORS:
        # A title is free text, so its quotes follow no rule.
        sample = list(islice(_split(text, separator, path, strict=False), _ROWS_SEARCHED))
        if not sample:
            continue
        if columns:
            header = max(sample, key=lambda row: _known(row, columns))
            score = _known(header, columns), header.width
        else:
            # A title is narrower than the table, or else padded to its width with empty cells.
            usual = max(Counter(len(row.cells) for row in sample).items(), key=lambda item: item[::-1])[0]
            header = next(
                (row for row in sample if row.width > min(usual - 1, max(usual // 2, 1))), sample[0]
            )
            score = sum(len(row.cells) == usual > 1 for row in sample), usual
        if best is None or score > best[0]:
            best = score, separator, header
    if best is None or (columns and not best[0][0]):
        # A quote that was never closed may have swallowed the header. A strict read names it.
        next(_split(text, ",", path), None)
        expected = ", ".join(dict.fromkeys(column.name for column in columns.values())) or "each column"
        raise InvalidInput(f"{path} has no header row that names {expected}.")
    return best[1], best[2]


def _known(row: _Row, columns: dict[str, Column]) -> int:
    return len({key_of(cell) for cell in row.cells} & columns.keys())


def _layout(header: _Row, path: str, columns: dict[str, Column]) -> list[Column | None]:
    """A column for each header cell. One that the type does not know is passed on as text."""
    layout = [columns.get(key_of(cell), Column(cell)) if cell else None for cell in header.cells]
    while layout[-1] is None:
        layout.pop()
    names = Counter(column.name for column in layout if column)
    where = f"The header of {path} (line {header.line})"
    for name, count in names.items():
        if count > 1:
            raise InvalidInput(f"{where} has {count} columns for field {name!r}.")
    absent = {column.name: column.required for column in columns.values() if column.name not in names}
    unknown = ", ".join(repr(cell) for cell in header.cells if cell and key_of(cell) not in columns)
    if missing := ", ".join(repr(name) for name, required in absent.items() if required):
        raise InvalidInput(
            f"{where} has no column for field {missing}." + (unknown and f" It has {unknown}.")
        )
    if absent and unknown:
        # It may be a misspelling, and then a default would silently take the place of the user's values.
        unset = ", ".join(map(repr, absent))
        terminal.complain(
            f"{where} has {unknown}, which the input has no field for, and lacks {unset}.", "warning"
        )
    return layout


def _record(row: _Row, layout: list[Column | None], conventions: Conventions, where: str) -> dict[str, Any]:
    if any(row.cells[len(layout) :]):
        raise InvalidInput(
            f"{where} has more values than the header has columns. Put quotes round a value that holds the "
            "separator, such as a decimal comma."
        )
    record: dict[str, Any] = {}
    for column, text in zip(layout, row.cells, strict=False):
        if column is None:
            continue
        if text:
            try:
                record[column.name] = cells.read(text, column, conventions)
            except ValueError as error:
                raise InvalidInput(f"{where}, field {column.name!r}: {error}.") from None
        elif not column.kinds or (column.required and column.kinds == {"string"}):
            record[column.name] = ""
    return record
