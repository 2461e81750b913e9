"""This module reads a CSV file into one input for each row, in the forms that spreadsheets save.

It finds the separator and the header, matches the columns to the fields of the saga's input type, and parses
each cell as its field's type. A cell that could mean two things, such as 01/02/2026, is rejected.
"""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, permutations
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from orchestrator.cli import terminal
from orchestrator.cli.inputs import json_files
from orchestrator.errors import InvalidInput, LimitExceeded
from orchestrator.limits import MAX_VALUE_BYTES

if TYPE_CHECKING:
    from orchestrator.saga.codec import Codec

DateOrder = Literal["dmy", "mdy"]
DecimalMark = Literal["point", "comma"]

_SEPARATORS = ",;\t|"
# The header must be among this many rows at the top of the file.
_ROWS_SEARCHED = 50
# This splits lines as `open(newline="")` does. A StringIO would copy the text at four bytes a character.
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]++")

# Besides a point or a comma, these characters can separate the thousands in a number.
_GROUP_SPACES = " '\u00a0\u202f\u2019"
_NUMBER = re.compile(rf"[-+]?[.,]*[0-9][0-9.,{_GROUP_SPACES}]*")
# A number such as 1.234 could be a little over one, or a little over a thousand.
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
_DATE = re.compile(r"([0-9]{1,4})([-/.])([0-9]{1,2})\2([0-9]{1,4})(?:[ T]++(.+))?")
# `strptime` would use the locale's month names, and would not accept "Sept".
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_NAMED_MONTH = [
    re.compile(rf"{first}[-. ]+{second}[-., ]+(?P<year>[0-9]{{4}})( .*)?")
    for first, second in permutations((r"(?P<day>[0-9]{1,2})", r"(?P<month>[a-z]{3,9})"))
]
_TIME = re.compile(r"([0-9]{1,2})(:[0-9:.]++) ?([AP]M)?(.*)", re.IGNORECASE)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True, slots=True)
class Column:
    """A `Column` is a field of the saga's input that a CSV column can fill.

    `kinds` are the field's JSON Schema types and formats, such as `integer`, `date` and `null`.
    """

    name: str
    required: bool = False
    kinds: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Conventions:
    """`Conventions` holds what is known about how a CSV file writes dates and numbers.

    `dates` (the order of day and month) and `decimal` (the decimal mark) come from command-line flags.
    `semicolons` is set if semicolons separate the cells, which suggests that the file comes from a country
    that uses a decimal comma.
    """

    dates: DateOrder | None = None
    decimal: DecimalMark | None = None
    semicolons: bool = False


class _CsvRow(NamedTuple):
    """A `_CsvRow` is the cells of one row, with the number of the line that the row starts on."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        """The number of cells that are not empty."""
        return sum(map(bool, self.cells))


def normalise_name(header: str) -> str:
    """Returns a name without case or punctuation, so that `Order ID` and `orderId` match `order_id`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", header).casefold())


def columns_of(codec: "Codec") -> dict[str, Column]:
    """Returns the fields of an input type, keyed by their normalised names and aliases."""
    aliased, named = (codec.json_schema(by_alias=by_alias) for by_alias in (True, False))
    fields, names = _object_schema(aliased), _object_schema(named)
    columns = {}
    for (alias, schema), name in zip(fields["properties"].items(), names["properties"], strict=True):
        kinds = {str(each.get("format") or each.get("type")) for each in _alternatives(schema, aliased)}
        column = Column(alias, alias in fields.get("required", ()), frozenset(kinds))
        columns[normalise_name(name)] = columns[normalise_name(alias)] = column
    return columns


def _object_schema(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns the one object type that a JSON Schema allows, or an empty type if it has none or several."""
    found = [each for each in _alternatives(schema, schema) if "properties" in each]
    return found[0] if len(found) == 1 else {"properties": {}}


def _alternatives(schema: dict[str, Any], root: dict[str, Any], depth: int = 0) -> Iterator[dict[str, Any]]:
    """Yields each type that a JSON Schema allows, after expanding its unions and references."""
    parts = schema.get("anyOf") or schema.get("oneOf") or []
    if "$ref" in schema:
        parts = [root["$defs"][schema["$ref"].rpartition("/")[2]]]
    if not parts:
        yield schema
    # The depth is limited because a union may refer to itself.
    for part in parts if depth < 8 else ():
        yield from _alternatives(part, root, depth + 1)


def parse_rows(
    text: str, path: str, columns: dict[str, Column], conventions: Conventions
) -> Iterator[tuple[int | None, dict[str, Any]]]:
    """Yields the line number and the fields of each data row. `path` names the file in an error."""
    csv.field_size_limit(MAX_VALUE_BYTES)
    separator, header = _find_header(text, path, columns)
    layout = _match_columns(header, path, columns)
    conventions = replace(conventions, semicolons=separator == ";")
    count, nullable = 0, [each.name for each in layout if each and each.required and "null" in each.kinds]
    for row in _split_rows(text, separator, path, header.line):
        # A file that was concatenated from several files repeats its header.
        if row.line > header.line and (row.cells != header.cells or row.filled == 1):
            count += 1
            record = _parse_row(row, layout, conventions, f"{path} row {count} (line {row.line})")
            yield row.line, record | {name: None for name in nullable if name not in record}


def _split_rows(
    text: str, separator: str, path: str, first: int = 1, *, strict: bool = True
) -> Iterator[_CsvRow]:
    """Yields the rows that are not empty, starting at line `first`.

    With `strict`, an unclosed quote is an error. Otherwise the quote swallows the rows that follow it.
    """
    lines = islice((line[0] for line in _LINE.finditer(text)), first - 1, None)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = first
    try:
        for raw in reader:
            row = _CsvRow(line, [cell.strip() for cell in raw])
            line = reader.line_num + first
            if row.filled:
                yield row
    except csv.Error as error:
        raise InvalidInput(
            f"{path} line {line} has a quote out of place or never closed ({error})."
        ) from None


def _find_header(text: str, path: str, columns: dict[str, Column]) -> tuple[str, _CsvRow]:
    """Returns the file's separator and its header, which is the row that names the most fields.

    For an input type without fields, the header is the first row of the file's most common width.
    """
    best: tuple[tuple[int, int], str, _CsvRow] | None = None
    for separator in _SEPARATORS:
        # A title is free text, so its quotes follow no rule.
        sample = list(islice(_split_rows(text, separator, path, strict=False), _ROWS_SEARCHED))
        if not sample:
            continue
        if columns:
            header = max(sample, key=lambda row: _count_fields_named(row, columns))
            score = _count_fields_named(header, columns), header.filled
        else:
            # A title is narrower than the table, or else padded to its width with empty cells.
            usual = max(Counter(len(row.cells) for row in sample).items(), key=lambda item: item[::-1])[0]
            header = next(
                (row for row in sample if row.filled > min(usual - 1, max(usual // 2, 1))), sample[0]
            )
            score = sum(len(row.cells) == usual > 1 for row in sample), usual
        if best is None or score > best[0]:
            best = score, separator, header
    if best is None or (columns and not best[0][0]):
        # A quote that was never closed may have swallowed the header. A strict read reports that.
        next(_split_rows(text, ",", path), None)
        expected = ", ".join(dict.fromkeys(column.name for column in columns.values())) or "each column"
        raise InvalidInput(f"{path} has no header row that names {expected}.")
    return best[1], best[2]


def _count_fields_named(row: _CsvRow, columns: dict[str, Column]) -> int:
    return len({normalise_name(cell) for cell in row.cells} & columns.keys())


def _match_columns(header: _CsvRow, path: str, columns: dict[str, Column]) -> list[Column | None]:
    """Returns the field for each cell of the header, or None for an empty cell.

    A column that matches no field of the input type is kept under its own name, as text.
    """
    layout = [columns.get(normalise_name(cell), Column(cell)) if cell else None for cell in header.cells]
    while layout[-1] is None:
        layout.pop()
    names = Counter(column.name for column in layout if column)
    where = f"The header of {path} (line {header.line})"
    for name, count in names.items():
        if count > 1:
            raise InvalidInput(f"{where} has {count} columns for field {name!r}.")
    absent = {column.name: column.required for column in columns.values() if column.name not in names}
    unknown = ", ".join(repr(cell) for cell in header.cells if cell and normalise_name(cell) not in columns)
    if missing := ", ".join(repr(name) for name, required in absent.items() if required):
        raise InvalidInput(
            f"{where} has no column for field {missing}." + (unknown and f" It has {unknown}.")
        )
    if absent and unknown:
        # If the unknown column is a misspelling, a default would silently replace the user's values.
        unset = ", ".join(map(repr, absent))
        terminal.print_warning(f"{where} has {unknown}, which the input has no field for, and lacks {unset}.")
    return layout


def _parse_row(
    row: _CsvRow, layout: list[Column | None], conventions: Conventions, where: str
) -> dict[str, Any]:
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
                record[column.name] = _parse_cell(text, column, conventions)
            except ValueError as error:
                raise InvalidInput(f"{where}, field {column.name!r}: {error}.") from None
        elif not column.kinds or (column.required and column.kinds == {"string"}):
            record[column.name] = ""
    return record


def _parse_cell(text: str, column: Column, conventions: Conventions) -> Any:
    """Returns a cell's value as its column's type, or raises `ValueError` if the cell is ambiguous.

    A cell in any other form is returned as text, for the input type's own validation to accept or reject.
    """
    kinds = column.kinds - {"null"}
    if kinds & {"date", "date-time"}:
        return _iso_date(text, conventions.dates)
    if kinds == {"time"}:
        return _iso_time(text)
    # A Decimal field allows both a number and a string. It gets the string, which keeps every digit.
    if ("number" in kinds or kinds == {"integer"}) and _NUMBER.fullmatch(text):
        number = _normalise_number(text, conventions, whole=kinds == {"integer"})
        if "string" in kinds:
            return number
        if re.fullmatch("[-+]?[0-9]+", number):
            return int(number)
        return float(number) if "number" in kinds else number
    if kinds == {"boolean"}:
        return _BOOLEANS.get(text.lower(), text)
    if kinds and kinds <= {"array", "object"}:
        try:
            return json_files.parse_one(text, "The cell")
        except (InvalidInput, LimitExceeded) as error:
            why = str(error).removesuffix(json_files.USE_EACH).removesuffix(".")
            raise ValueError(f"it holds a list or an object, so it must be written as JSON. {why}") from None
    return text


def _normalise_number(text: str, conventions: Conventions, *, whole: bool) -> str:
    """Rewrites a number with a decimal point and no thousands separators.

    `whole` says that the number is for an integer field.
    """
    decimal = conventions.decimal
    if decimal is None and "," in text and "." in text:
        decimal = "comma" if text.rindex(",") > text.rindex(".") else "point"
    if decimal is None:
        doubtful = _MAYBE_THOUSANDS.fullmatch(text) and (whole or conventions.semicolons)
        if "," in text or doubtful:
            raise ValueError(
                f"{text!r} is ambiguous: its mark may be a decimal one or separate thousands. "
                "Say which the file uses, with --decimal comma or --decimal point"
            )
    mark, group = (",", ".") if decimal == "comma" else (".", ",")
    separator = f"[{group}{_GROUP_SPACES}]"
    if not re.fullmatch(rf"[-+]?([1-9][0-9]{{0,2}}({separator}[0-9]{{3}})+|[0-9]*)([{mark}][0-9]*)?", text):
        raise ValueError(f"{text!r} is not a number with a decimal {decimal or 'point'}")
    return re.sub(separator, "", text).replace(mark, ".")


def _iso_date(text: str, order: DateOrder | None) -> str:
    """Rewrites a date, and any time after it, in ISO 8601 form."""
    match = _DATE.fullmatch(_month_as_number(text))
    if match is None:
        # pydantic would take a spreadsheet's day number, or 20260301, for seconds since 1970.
        if re.fullmatch(r"[-+]?[0-9]*+([.,][0-9]*)?([eE][-+]?[0-9]+)?", text):
            raise ValueError(
                f"{text!r} is a bare number, which is ambiguous as a date. Write it as 2026-03-01"
            )
        return text
    first, _, second, third, time = match.groups()
    if len(first) == 4:
        year, month, day = int(first), int(second), int(third)
    elif len(third) != 4:
        raise ValueError(f"{text!r} is ambiguous without a four-digit year. Write it as 2026-03-01")
    else:
        year, day, month = int(third), int(first), int(second)
        if order is None and day != month and max(day, month) <= 12:
            raise ValueError(
                f"{text!r} is an ambiguous date: the day or the month may come first. "
                "Say which, with --dates dmy or --dates mdy"
            )
        if order == "mdy" or (order is None and month > 12):
            day, month = month, day
    return f"{year:04}-{month:02}-{day:02}" + (f"T{_iso_time(time)}" if time else "")


def _month_as_number(text: str) -> str:
    """Rewrites a date with a month's name, such as `1 Mar 2026` or `March 1, 2026`, as `2026-3-1`."""
    for pattern in _NAMED_MONTH:
        match = pattern.fullmatch(text.lower())
        if match is None:
            continue
        for number, month in enumerate(_MONTHS, 1):
            if month.startswith(match["month"]):
                return f"{match['year']}-{number}-{match['day']}{text[match.end('year') :]}"
    return text


def _iso_time(text: str) -> str:
    """Rewrites a time of day, such as `1:05 PM`, in ISO 8601 form."""
    match = _TIME.fullmatch(text)
    if match is None:
        return text
    hour, rest, half, zone = int(match[1]), match[2], (match[3] or "").upper(), match[4].strip()
    if half and 1 <= hour <= 12:
        hour = hour % 12 + (12 if half == "PM" else 0)
    elif half and (hour > 12) != (half == "PM"):
        raise ValueError(f"{text!r} is ambiguous: its hour is not in the {half} half of the day")
    return f"{hour:02}{rest}{'Z' if zone == 'UTC' else zone}"
