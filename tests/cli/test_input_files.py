from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import pytest
from pydantic import BaseModel, Field

from orchestrator import InvalidInput
from orchestrator.cli.inputs.csv_files import Conventions
from orchestrator.cli.inputs.run_inputs import read_requests
from orchestrator.saga.codec import Codec


class Order(BaseModel):
    order_id: str
    customer: str
    amount: Decimal
    due: date
    count: int = 1


class Extras(BaseModel):
    at: datetime | None
    rush: bool = Field(False, alias="isRush")
    sizes: list[int] = []
    weight: float = 0


CSV = "order_id,customer,amount,due,count\n007,Café €,12.50,2026-03-01,2\n8,Zoë,3,2026-12-25,\n"
ORDERS = [
    Order(order_id="007", customer="Café €", amount=Decimal("12.50"), due=date(2026, 3, 1), count=2),
    Order(order_id="8", customer="Zoë", amount=Decimal(3), due=date(2026, 12, 25)),
]
LINES = [order.model_dump_json() for order in ORDERS]


def read(content, name="orders.csv", model=Order, **conventions):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    codec = Codec(model, "The input")
    return [
        codec.accept(entry.input, entry.description)
        for entry in read_requests(name, codec, None, Conventions(**conventions))
    ]


SAVED_AS = {
    "plain": CSV,
    **{
        name: CSV.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "cp1252")
    },
    "crlf": CSV.replace("\n", "\r\n"),
    "cr": CSV.replace("\n", "\r"),
    "semicolons": CSV.replace(",", ";"),
    "excel's hint": "sep=;\n" + CSV.replace(",", ";"),
    "tabs in utf-16": CSV.replace(",", "\t").encode("utf-16"),
    "spaces": CSV.replace(",", " , "),
    "header": CSV.replace("order_id,customer", " Order ID ,CUSTOMER"),
    "empty rows": "\n" + CSV.replace("\n", "\n,,,,\n\n"),
    "empty column": CSV.replace("\n", ",\n"),
    "title": "Orders, by customer\nExported 2026-03-01,,,,\n\n" + CSV,
    "title with a quote": '"Big" orders\n' + CSV,
    "joined": CSV.replace("\n8", "\n\ufefforder_id,customer,amount,due,count\n8"),
    "plain day first": CSV.replace("2026-12-25", "25/12/2026"),
    "month names": CSV.replace("2026-03-01", "1-Mar-2026").replace("2026-12-25", '"December 25, 2026"'),
    "plain month first": CSV.replace("2026-12-25", "12/25/2026"),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_csv_as_people_save_it(name):
    assert read(SAVED_AS[name]) == ORDERS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", f"[{','.join(LINES)}]"),
        ("a.json", f"[{','.join(LINES)}]".encode("utf-16")),
        ("a.jsonl", ("\r\n\r\n".join(LINES) + "\r\n").encode("utf-8-sig")),
        ("a.json", "\n".join(LINES)),
        ("a.jsonl", f"[{','.join(LINES)}]"),
        ("no suffix", "\n".join(LINES).encode("cp1252")),
    ],
)
def test_json_as_people_save_it(name, content):
    assert read(content, name) == ORDERS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CSV.replace("2026-03-01", "01/03/2026"), r"row 1 \(line 2\), field 'due'.*ambiguous.*--dates"),
        (CSV.replace("2026-03-01", "01/03/26"), "field 'due'.*four-digit year"),
        (CSV.replace("2026-03-01", "0"), "field 'due'.*bare number"),
        (CSV.replace(",", ";").replace("12.50", "12,50"), "field 'amount'.*ambiguous.*--decimal"),
        (CSV.replace("12.50", '"1,250"'), "field 'amount'.*ambiguous"),
        (CSV.replace(",", ";").replace("12.50", "1.250"), "field 'amount'.*ambiguous"),
        (CSV.replace(",2\n", ",2.000\n"), "field 'count'.*ambiguous"),
        (CSV.replace("12.50", "12,50"), r"row 1 \(line 2\) has more values"),
        (CSV.replace("Café", '"Café'), "line 2 has a quote"),
        (CSV.replace("amount", "amuont"), "no column for field 'amount'. It has 'amuont'"),
        (CSV.replace("count", "Amount"), "2 columns for field 'amount'"),
        (CSV.partition("\n")[2], "no header row that names order_id"),
        (CSV[:-14], r"row 2 \(line 3\).*field 'due'"),
        (CSV.encode() + b"9,\xe9,1,2026-01-01", "line 4 is not valid UTF-8"),
        (CSV.replace("Café €", "Иванов").replace("Zoë", "Zoe").encode("cp1251"), "line 2 is not valid UTF-8"),
        (CSV.encode("utf-16")[:-1], "line 3 is not valid UTF-16"),
        (CSV.encode("utf-8-sig") + b"9,\xe9", "line 4 is not valid UTF-8 text"),
        (CSV.encode("cp1252") + b"9,\x81", "is not valid UTF-8"),
        (("名前," + CSV).encode("utf-16-le"), "line 1 is not valid UTF-8"),
        (("一," + CSV).encode("utf-16-le"), "line 1 is not valid UTF-16"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"PK\x03\x04", "workbook"),
        (" \n", "is empty"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_doubtful_is_refused_by_name(content, message):
    with pytest.raises(InvalidInput, match=message):
        read(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{LINES[0]}\n\n{{", "line 3, column 2"),
        ('{"a": 1, "a": 2}', "'a' appears twice"),
        ('{"amount": 0.12345678901234567890123}', "put it in quotes"),
        (f'{LINES[0]}\n\n{{"order_id": 1}}', r"row 2 \(line 3\).*field 'order_id'"),
    ],
)
def test_bad_json_is_refused_by_line(content, message):
    with pytest.raises(InvalidInput, match=message):
        read(content, "orders.jsonl")


def test_a_user_can_say_what_the_file_means():
    german = "order_id;customer;amount;due\n1;A;1.234,50;01.03.2026"
    american = 'order_id,customer,amount,due\n1,A,"1,234.50",3/1/2026'
    wanted = [Order(order_id="1", customer="A", amount=Decimal("1234.50"), due=date(2026, 3, 1))]

    assert (
        read(german, dates="dmy", decimal="comma") == read(american, dates="mdy", decimal="point") == wanted
    )
    with pytest.raises(InvalidInput, match="not a number with a decimal point"):
        read(german, dates="dmy", decimal="point")


@pytest.mark.parametrize("amount", ['"1,234.50"', '"1.234,50"', "1 234.50"])
def test_a_number_with_one_reading_needs_no_flag(amount):
    assert read(CSV.replace("12.50", amount))[0].amount == Decimal("1234.50")


def test_cells_take_their_fields_types():
    content = 'at,Is Rush,sizes,weight\n25/12/2026 1:05 PM,TRUE,"[1, 2]",1.250\n,no,,1e3'

    assert read(content, model=Extras) == [
        Extras(at=datetime(2026, 12, 25, 13, 5), isRush=True, sizes=[1, 2], weight=1.25),
        Extras(at=None, weight=1000),
    ]


def test_a_misspelt_optional_column_is_pointed_out(capsys):
    assert read(CSV.replace("count", "cuont"))[0].count == 1
    assert "has 'cuont', which the input has no field for, and lacks 'count'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("a,b\n1,\n", [{"a": "1", "b": ""}]),
        ("Report\n\na;b\n1,5;2\n", [{"a": "1,5", "b": "2"}]),
        ("Report,,\na,b,c\n1,2,3\n", [{"a": "1", "b": "2", "c": "3"}]),
        ("a,b,,\n1,2,,\n", [{"a": "1", "b": "2"}]),
        ("url\nx\nurl\n", [{"url": "x"}, {"url": "url"}]),
    ],
)
def test_a_saga_without_a_type_gets_text(content, rows):
    assert read(content, model=Any) == rows


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("value", ["a", "é", "€", "山田太郎", "서울", "Иванов", "🎉"])
def test_a_very_short_file_is_decoded_exactly(value, encoding):
    assert read(f"n\n{value}".encode(encoding), model=Any) == [{"n": value}]


def test_utf_16_that_is_cut_off_is_refused():
    with pytest.raises(InvalidInput, match="not valid UTF-16"):
        read("a,b".encode("utf-16")[:-1], model=Any)


def test_a_nul_in_a_cell_is_kept():
    assert read("a,b\n1,x\0\n", model=Any) == [{"a": "1", "b": "x\0"}]
    assert read("a,b\nx\0,1\n", model=Any) == [{"a": "x\0", "b": "1"}]
