"""Reads CSV: finds the separator and the header, and matches headers to the input's fields.

MERGED: Reads one cell's text as its column's type. What could mean two things is refused.

MERGED: What a saga's input type expects of a table's columns.
"""

import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, permutations
from typing import Any, Literal, NamedTuple

from orchestrator.cli import terminal
from orchestrator.cli.inputs import json_files
from orchestrator.errors import InvalidInput, LimitExceeded
from orchestrator.limits import MAX_VALUE_BYTES
from orchestrator.saga.codec import Codec


@dataclass(frozen=True, slots=True)
class Column:
    """`kinds` are JSON Schema's types and formats, such as `integer`, `date` and `null`."""

    name: str
    required: bool = False
    kinds: frozenset[str] = frozenset()


def key_of(header: str) -> str:
    """`Order ID`, `order-id` and `orderId` are all `order_id`."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", header).casefold())


def columns_of(codec: Codec) -> dict[str, Column]:
    """By the key of each field's name and of its alias. Empty for a type without fields."""
    aliased, named = (codec.json_schema(by_alias=by_alias) for by_alias in (True, False))
    fields, names = _with_fields(aliased), _with_fields(named)
    columns = {}
    for (alias, schema), name in zip(fields["properties"].items(), names["properties"], strict=True):
        kinds = {str(each.get("format") or each.get("type")) for each in _alternatives(schema, aliased)}
        column = Column(alias, alias in fields.get("required", ()), frozenset(kinds))
        columns[key_of(name)] = columns[key_of(alias)] = column
    return columns


def _with_fields(schema: dict[str, Any]) -> dict[str, Any]:
    found = [each for each in _alternatives(schema, schema) if "properties" in each]
    return found[0] if len(found) == 1 else {"properties": {}}


def _alternatives(schema: dict[str, Any], root: dict[str, Any], depth: int = 0) -> Iterator[dict[str, Any]]:
    parts = schema.get("anyOf") or schema.get("oneOf") or []
    if "$ref" in schema:
        parts = [root["$defs"][schema["$ref"].rpartition("/")[2]]]
    if not parts:
        yield schema
    # A union may name itself.
    for part in parts if depth < 8 else ():
        yield from _alternatives(part, root, depth + 1)


DateOrder = Literal["dmy", "mdy"]
DecimalMark = Literal["point", "comma"]

_GROUP_SPACES = " '\u00a0\u202f\u2019"
_NUMBER = re.compile(rf"[-+]?[.,]*[0-9][0-9.,{_GROUP_SPACES}]*")
# 1.234 is a little over one, or a little over a thousand.
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9][0-9]{0,2}\.[0-9]{3}")
_DATE = re.compile(r"([0-9]{1,4})([-/.])([0-9]{1,2})\2([0-9]{1,4})(?:[ T]++(.+))?")
_MONTHS = "january february march april may june july august september october november december".split()  # noqa: SIM905
_NAMED_MONTH = [
    re.compile(rf"{first}[-. ]+{second}[-., ]+(?P<year>[0-9]{{4}})( .*)?")
    for first, second in permutations((r"(?P<day>[0-9]{1,2})", r"(?P<month>[a-z]{3,9})"))
]
_TIME = re.compile(r"([0-9]{1,2})(:[0-9:.]++) ?([AP]M)?(.*)", re.IGNORECASE)
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True, slots=True)
class Conventions:
    """What the user has said of the file. `semicolons` hints that it comes from a decimal-comma country."""

    dates: DateOrder | None = None
    decimal: DecimalMark | None = None
    semicolons: bool = False


def read(text: str, column: Column, conventions: Conventions) -> Any:
    """Raises `ValueError`. What is not understood here is passed on as text, for the type to judge."""
    kinds = column.kinds - {"null"}
    if kinds & {"date", "date-time"}:
        return _date(text, conventions.dates)
    if kinds == {"time"}:
        return _time(text)
    # A Decimal is a number or a string.
    if ("number" in kinds or kinds == {"integer"}) and _NUMBER.fullmatch(text):
        number = _number(text, conventions, whole=kinds == {"integer"})
        if "string" in kinds:
            return number
        if re.fullmatch("[-+]?[0-9]+", number):
            return int(number)
        return float(number) if "number" in kinds else number
    if kinds == {"boolean"}:
        return _BOOLEANS.get(text.lower(), text)
    if kinds and kinds <= {"array", "object"}:
        try:
            return json_files.one(text, "The cell")
        except (InvalidInput, LimitExceeded) as error:
            why = str(error).removesuffix(json_files.USE_EACH).removesuffix(".")
            raise ValueError(f"it holds a list or an object, so it must be written as JSON. {why}") from None
    return text


def _number(text: str, conventions: Conventions, *, whole: bool) -> str:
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


def _date(text: str, order: DateOrder | None) -> str:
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
    return f"{year:04}-{month:02}-{day:02}" + (f"T{_time(time)}" if time else "")


def _month_as_number(text: str) -> str:
    """`1 Mar 2026`, `01-Mar-2026` and `March 1, 2026` become `2026-3-1`."""
    for pattern in _NAMED_MONTH:
        match = pattern.fullmatch(text.lower())
        if match is None:
            continue
        for number, month in enumerate(_MONTHS, 1):
            if month.startswith(match["month"]):
                return f"{match['year']}-{number}-{match['day']}{text[match.end('year') :]}"
    return text


def _time(text: str) -> str:
    match = _TIME.fullmatch(text)
    if match is None:
        return text
    hour, rest, half, zone = int(match[1]), match[2], (match[3] or "").upper(), match[4].strip()
    if half and 1 <= hour <= 12:
        hour = hour % 12 + (12 if half == "PM" else 0)
    elif half and (hour > 12) != (half == "PM"):
        raise ValueError(f"{text!r} is ambiguous: its hour is not in the {half} half of the day")
    return f"{hour:02}{rest}{'Z' if zone == 'UTC' else zone}"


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
                record[column.name] = read(text, column, conventions)
            except ValueError as error:
                raise InvalidInput(f"{where}, field {column.name!r}: {error}.") from None
        elif not column.kinds or (column.required and column.kinds == {"string"}):
            record[column.name] = ""
    return record
