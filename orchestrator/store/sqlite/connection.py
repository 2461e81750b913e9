"""One SQLite connection."""

import sqlite3
from bisect import bisect_right
from collections.abc import Collection, Sequence
from functools import cache
from math import nan
from typing import Any

from sqlalchemy import FromClause, LargeBinary, text
from sqlalchemy.dialects import sqlite
from sqlalchemy.dialects.sqlite.base import SQLiteCompiler

from orchestrator.clock import now_us
from orchestrator.events.envelope import Record, Sealed
from orchestrator.limits import MAX_POSITION
from orchestrator.store import test_clock
from orchestrator.store.connection import Connection, Row
from orchestrator.store.statements import APPEND, Insert, Statement, as_text
from orchestrator.store.tables import EVENTS, VERSION_TABLE

# Rows go many to a statement: `executemany` gives up the GIL at each row, and a busy step then keeps it.
# Sizes come from a short list, so that few statements are prepared. All stay under SQLite's parameter limit.
_SIZES = (*range(1, 21), 32, 64, 96, 256)

# CROSS JOIN tells SQLite to keep this order: one index search for each stream.
_TAILS = Statement(
    text(
        f"SELECT {', '.join(f'e.{name}' for name in Record._fields)} "
        f"FROM json_each(:heads) AS head CROSS JOIN {EVENTS.name} AS e "
        "ON e.stream = head.key AND e.version > head.value ORDER BY e.position"
    )
)
_HAS_TABLES = Statement(text(f"SELECT 1 FROM sqlite_master WHERE name = '{VERSION_TABLE}'"))


class _Compiler(SQLiteCompiler):
    def get_from_hint_text(self, table: FromClause, text: str | None) -> str | None:
        return text


_DIALECT = sqlite.dialect(paramstyle="named")
_DIALECT.statement_compiler = _Compiler


class SqliteConnection(Connection):
    """`execute` is the driver's, or its like on a caller's SQLAlchemy connection."""

    exclusive = True

    def __init__(self, execute: Any) -> None:
        self._execute = execute
        self._last_key = 0
        self.ahead_us: int | None = None

    def rows(self, statement: Statement, **parameters: Any) -> list[Row]:
        if "sqlite" not in statement.compiled:
            compiled = statement.clause.compile(dialect=_DIALECT)
            statement.compiled["sqlite"] = str(compiled), dict(compiled.params or {})
        sql, bound = statement.compiled["sqlite"]
        return self._execute(sql, bound | as_text(parameters)).fetchall()  # type: ignore[no-any-return]

    def insert(self, statement: Insert, rows: Sequence[Row]) -> None:
        done, width = 0, len(statement.columns)
        while done < len(rows):
            size = _SIZES[bisect_right(_SIZES, len(rows) - done) - 1]
            # For None and bytes the driver looks for an adapter, which is slow. SQLite stores NaN as NULL.
            values: list[Any] = [
                nan if value is None else value for row in rows[done : done + size] for value in row
            ]
            for column in _blob_columns(statement):
                values[column::width] = map(bytearray, values[column::width])
            self._last_key = self._execute(_insert_sql(statement, size), tuple(values)).lastrowid
            done += size

    def append(self, events: Sequence[Sealed], *, placed: bool) -> Sequence[int]:
        # The positions are consecutive, because the writer has the file to itself.
        self.insert(APPEND, events)
        return range(self._last_key - len(events) + 1, self._last_key + 1)

    def tails(self, heads: dict[str, int], *, lock: Collection[str]) -> tuple[list[Row], Collection[str]]:
        return self.rows(_TAILS, heads=heads), lock

    def now_us(self) -> int:
        if self.ahead_us is None:
            self.ahead_us = test_clock.ahead_us(self)
        return now_us() + self.ahead_us

    def forget_clock(self) -> None:
        self.ahead_us = None

    def horizon(self) -> int:
        return MAX_POSITION

    def has_tables(self) -> bool:
        return bool(self.rows(_HAS_TABLES))


class DirectConnection(SqliteConnection):
    def __init__(self, raw: sqlite3.Connection) -> None:
        super().__init__(raw.execute)
        self.raw = raw


class LenientConnection(DirectConnection):
    """Damaged text is read with U+FFFD in it, so that whoever checks the log can say where it is."""

    def rows(self, statement: Statement, **parameters: Any) -> list[Row]:
        try:
            return super().rows(statement, **parameters)
        except sqlite3.OperationalError as error:
            if "Could not decode" not in str(error):
                raise
        self.raw.text_factory = lambda text: text.decode(errors="replace")
        return super().rows(statement, **parameters)


@cache
def _blob_columns(statement: Insert) -> list[int]:
    columns = enumerate(statement.columns)
    return [index for index, each in columns if isinstance(each.type, LargeBinary) and not each.nullable]


@cache
def _insert_sql(statement: Insert, rows: int) -> str:
    quote = _DIALECT.identifier_preparer.quote
    columns = ", ".join(quote(column.name) for column in statement.columns)
    values = ", ".join([f"({', '.join('?' * len(statement.columns))})"] * rows)
    # After any error we roll back all that we wrote, so SQLite need not journal each statement.
    sql = f"INSERT OR FAIL INTO {statement.table.name} ({columns}) VALUES {values}"
    if not (statement.replace or statement.add):
        return sql
    key = ", ".join(quote(column.name) for column in statement.table.primary_key)
    changes = [f"{name} = excluded.{name}" for name in map(quote, statement.replace)]
    changes += [f"{name} = {name} + excluded.{name}" for name in map(quote, statement.add)]
    return f"{sql} ON CONFLICT ({key}) DO UPDATE SET {', '.join(changes)}"
