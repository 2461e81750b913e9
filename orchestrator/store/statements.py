"""Statements are written with SQLAlchemy Core, compiled once, and run on the driver."""

from functools import cached_property
from typing import Any

from sqlalchemy import ClauseElement, ColumnElement, Table, bindparam, func, literal_column, select
from sqlalchemy.dialects import sqlite

_DIALECT = sqlite.dialect(paramstyle="named")


class Statement:
    def __init__(self, clause: ClauseElement) -> None:
        self._clause = clause

    @cached_property
    def compiled(self) -> tuple[str, dict[str, Any]]:
        """The SQL, and the values that were bound when it was written."""
        compiled = self._clause.compile(dialect=_DIALECT)
        return str(compiled), dict(compiled.params or {})


class Insert:
    """Many rows in one statement. `replace` names the columns that a row with the same key takes over."""

    def __init__(self, table: Table, *, skip: int = 0, replace: tuple[str, ...] = ()) -> None:
        quote = _DIALECT.identifier_preparer.quote
        columns = [quote(column.name) for column in table.columns][skip:]
        # After any error we roll the whole transaction back, so SQLite need not journal each statement.
        self._head = f"INSERT OR FAIL INTO {table.name} ({', '.join(columns)}) VALUES "
        self._row = f"({', '.join('?' * len(columns))})"
        self._tail = ""
        if replace:
            key = ", ".join(quote(column.name) for column in table.primary_key)
            changes = ", ".join(f"{quote(name)} = excluded.{quote(name)}" for name in replace)
            self._tail = f" ON CONFLICT ({key}) DO UPDATE SET {changes}"
        self._sql: dict[int, str] = {}

    def sql(self, rows: int) -> str:
        if rows not in self._sql:
            self._sql[rows] = self._head + ", ".join([self._row] * rows) + self._tail
        return self._sql[rows]


def columns_from(table: Table, first: str) -> tuple[str, ...]:
    names = table.columns.keys()
    return tuple(names[names.index(first) :])


def among(column: ColumnElement[Any], name: str) -> ColumnElement[bool]:
    """`column IN` a list that is passed as one parameter, so its length meets no limit."""
    return column.in_(select(func.json_each(bindparam(name)).table_valued("value").c.value))


def constant(word: str) -> ColumnElement[str]:
    """One of our own words, written into the SQL: a partial index is not used for a parameter."""
    return literal_column(f"'{word}'")
