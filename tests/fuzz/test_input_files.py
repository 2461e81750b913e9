"""`--each` and `--input`: tables that are written and read back, single cells, and damaged files."""

import csv
import io
import json
import re
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any

import pytest
from pydantic import BaseModel

from orchestrator import InvalidInput
from orchestrator.cli import flags
from orchestrator.cli.inputs.csv_files import Conventions
from orchestrator.cli.inputs.run_inputs import read_requests
from orchestrator.limits import DEFAULT_VALUE_BYTES
from orchestrator.saga.codec import ANY_JSON, Codec
from tests.fuzz.harness import REFUSED, bounded_time, fuzz, outcome
from tests.fuzz.mutating import mangled_file, mutated


class Row(BaseModel):
    order_id: str
    note: str = ""
    count: int = 0
    amount: Decimal = Decimal(0)
    weight: float = 0
    due: date | None = None
    at: datetime | None = None
    opens: time | None = None
    rush: bool = False
    sizes: list[Any] = []


ROW = Codec(Row, "The input")
WORDS = ["order_id", "count", "due", " AM", " PM", " UTC", "Mar", "13", "2026", "sep=;", '""', "NaN", '"a":']


@pytest.fixture(autouse=True)
def _one_schema(monkeypatch):
    """Making a type's JSON Schema takes ten times as long as reading a small file."""
    schemas = {flag: ROW.json_schema(by_alias=flag) for flag in (True, False)}
    monkeypatch.setattr(ROW, "json_schema", lambda by_alias: schemas[by_alias])


def read(content, name="rows.csv", codec=ROW, ids=None, **conventions):
    """As far as `start` goes before it writes."""
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode(errors="replace"))
    entries = read_requests(name, codec, ids, Conventions(**conventions))
    stored = [codec.store(entry.input, entry.description, DEFAULT_VALUE_BYTES) for entry in entries]
    return [codec.decode(value, "It") for value in stored]


def cell(field, text, **conventions):
    quoted = text.replace('"', '""')
    return getattr(read(f'order_id,{field}\n1,"{quoted}"', **conventions)[0], field)


def any_row(chance):
    at = datetime(1900, 1, 1) + timedelta(minutes=chance.randrange(10**8))
    letters = chance.choices("ab0 ,;\t|\"'\n\\é€", k=chance.randint(0, 8))
    return Row(
        order_id=f"{chance.randrange(1_000):04}",
        note=f"<{''.join(letters)}>",
        count=chance.randint(-(10 ** chance.randint(0, 20)), 10 ** chance.randint(0, 20)),
        amount=Decimal(chance.randrange(10 ** chance.randint(1, 22))).scaleb(-chance.randint(0, 4)),
        weight=chance.randrange(10**7) / 8,
        due=chance.choice([None, at.date()]),
        at=at,
        rush=chance.random() < 0.5,
        sizes=chance.choice([[], [1, "a,b"], [{"x": 1.5}]]),
    )


def as_table(chance, rows):
    """As a spreadsheet of some country saves them. Gives the conventions too."""
    decimal, dates = chance.choice(["point", "comma"]), chance.choice(["dmy", "mdy"])
    mark, group = (".", ",") if decimal == "point" else (",", ".")
    marks = str.maketrans({".": mark, ",": chance.choice([group, "", "", " ", "'"])})
    local = "%d.%m.%Y" if dates == "dmy" else "%m/%d/%Y"
    day, hour = (
        chance.choice(["%Y-%m-%d", local, "%d %b %Y", "%B %d, %Y"]),
        chance.choice(["%H:%M", "%I:%M %p"]),
    )

    def shown(value):
        if type(value) in (int, float, Decimal):
            return f"{value:,}".translate(marks)
        if isinstance(value, date):
            return value.strftime(f"{day} {hour}" if isinstance(value, datetime) else day)
        return json.dumps(value) if isinstance(value, list) else value

    out, fields = io.StringIO(), chance.sample(list(Row.model_fields), len(Row.model_fields))
    table = csv.writer(out, delimiter=chance.choice(",;\t|"), quoting=chance.choice([0, csv.QUOTE_ALL]))
    table.writerows(chance.choice([[], [["Orders, March"], []]]))
    table.writerow([chance.choice([name, name.replace("_", " ").title()]) for name in fields])
    table.writerows([shown(getattr(row, name)) for name in fields] for row in rows)
    return out.getvalue(), {"decimal": decimal, "dates": dates}


def test_a_table_comes_back_as_it_was_written():
    def check(chance):
        rows = [any_row(chance) for _ in range(chance.randint(1, 3))]
        text, conventions = as_table(chance, rows)
        content = text.encode(chance.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]))

        assert read(content, **conventions) == rows, text
        assert outcome(read, content) in (rows, REFUSED) or re.search(r"\d\.\d{3}\b", text), text

    fuzz(check, 60)


def test_a_damaged_number_keeps_its_digits_or_is_refused():
    def check(chance):
        field = chance.choice(["count", "amount", "weight"])
        text = mutated(
            chance, chance.choice(["12", "-1,234.50", "1.234,5", "0.125", "1 234", str(2**70 + 1)])
        )
        found = outcome(cell, field, text, decimal=chance.choice([None, "point", "comma"]))
        if found is not REFUSED and text.isascii() and "e" not in text.lower() and len(text) < 300:
            kept, written = (
                re.sub(r"\D", "", each).strip("0") for each in (f"{Decimal(str(found)):f}", text)
            )
            # Whoever declares a float has asked for the nearest one.
            assert kept == written or (field == "weight" and len(written) > 15), (field, text, found)

    fuzz(check, 200)


def test_a_damaged_date_keeps_its_year_and_its_half_of_the_day_or_is_refused():
    def check(chance):
        samples = [
            "2026-03-01",
            "25/12/2026 1:05 PM",
            "1 Mar 2026 12:00 AM",
            "2026-03-01T09:30:00Z",
            "9",
            "9:30 PM",
        ]
        field, text = chance.choice(["due", "at", "opens"]), mutated(chance, chance.choice(samples), WORDS)
        found = outcome(cell, field, text, dates=chance.choice([None, "dmy", "mdy"]))
        if found is not REFUSED and found is not None:
            assert ":" in text if field == "opens" else f"{found.year:04}" in text, (field, text, found)
            if field != "due" and (half := re.search(r"(?i)\d ?([AP])M", text)):
                assert (found.hour >= 12) == (half[1] in "Pp"), (field, text, found)

    fuzz(check, 200)


def test_json_is_read_as_the_standard_library_reads_it():
    def check(chance):
        samples = ['{"a": [1, 2.5, null], "b": {"c": "é"}}', "[0.1, -7e3]", '"text"', "10", "1.5", "true"]
        text = mutated(chance, chance.choice(samples), WORDS)
        for reader in (flags.json_value, lambda text: flags.json_or_text(text, "it")):
            found = outcome(reader, text)
            if found is not REFUSED and found is not text:
                assert json.dumps(found) == json.dumps(json.loads(text.strip())), text
        found = outcome(read, text, "rows.jsonl", ANY_JSON)
        if found is not REFUSED and re.fullmatch(r"[\w.+-]+", text, re.ASCII):
            assert found == [json.loads(text)], text

    fuzz(check, 200)


def test_damaged_files():
    def check(chance):
        rows = [any_row(chance) for _ in range(2)]
        lines = [row.model_dump_json() for row in rows]
        table, conventions = as_table(chance, rows)
        name, text = chance.choice(
            [("a.csv", table), ("a", table), ("a.jsonl", "\n".join(lines)), ("a", f"[{','.join(lines)}]")]
        )
        codec, ids = chance.choice([ROW, ROW, ANY_JSON]), chance.choice([None, "x", "{order_id}-{sizes}"])
        content = mangled_file(chance, text, WORDS)

        found = outcome(read, content, name, codec, ids, **conventions)

        assert found is REFUSED or len(found) <= len(content)

    fuzz(check, 150)


@pytest.mark.parametrize(
    ("field", "text", "said"),
    [
        ("due", ".0", "bare number"),
        ("at", "1.5e9", "bare number"),
        ("at", "2026-03-01 0:30 PM", "not in the PM half"),
        ("at", "2026-03-01 13:30 AM", "not in the AM half"),
        ("sizes", '[{"a": 1, "a": 2}]', "'a' appears twice"),
        pytest.param("amount", "5" * 200_000 + "!", "valid decimal", id="a long number"),
        pytest.param("at", "1/1/2026" + " " * 200_000 + "a\nb", "valid datetime", id="a long gap"),
    ],
)
def test_cells_that_were_found(field, text, said):
    with bounded_time(), pytest.raises(InvalidInput, match=f"row 1 .*field '{field}'.*{said}"):
        cell(field, text)


def test_a_time_of_day_is_read_alike_with_and_without_its_date():
    for text, right in [("9:30", time(9, 30)), ("1:05 PM", time(13, 5)), ("0:30 AM", time(0, 30))]:
        assert cell("opens", text) == cell("at", f"2026-03-01 {text}").time() == right


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("007", "line 1, column 2"),
        ("1\n2026-03-01", "line 2, column 5"),
        ("1e9999999", "too large"),
        ("1e" + "9" * 20, "too large"),
        ("1e-400", "too small"),
        ("1.00000000000000000000000000000001", "more digits than a float keeps"),
    ],
)
def test_json_that_was_found(text, said):
    with pytest.raises(InvalidInput, match=said):
        read(text, "rows.jsonl", ANY_JSON)
