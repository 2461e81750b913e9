"""Statements are written with SQLAlchemy Core, compiled once, and run on the driver."""

from functools import cached_property
from typing import Any, TypeVar

from sqlalchemy import (
    ClauseElement,
    ColumnElement,
    FromClause,
    Select,
    Table,
    bindparam,
    func,
    literal_column,
    select,
)
from sqlalchemy.dialects import sqlite
from sqlalchemy.dialects.sqlite.base import SQLiteCompiler

from orchestrator.store.tables import TASKS

S = TypeVar("S", bound=Select[*tuple[Any, ...]])


class _Compiler(SQLiteCompiler):
    def get_from_hint_text(self, table: FromClause, text: str | None) -> str | None:
        return text


_DIALECT = sqlite.dialect(paramstyle="named")
_DIALECT.statement_compiler = _Compiler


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


def indexed(query: S, table: Table, index: str) -> S:
    """SQLite's own choice changes with its version, and to a full scan after an ANALYZE of small tables."""
    return query.with_hint(table, f"INDEXED BY {table.name}_{index}", "sqlite")


def in_phase(query: S, phase: str, index: str | None = None) -> S:
    """Of the tasks in this phase, through the partial index that holds only them."""
    return indexed(query.where(TASKS.c.phase == constant(phase)), TASKS, index or phase)


def constant(word: str) -> ColumnElement[str]:
    """One of our own words, written into the SQL: a partial index is not used for a parameter."""
    return literal_column(f"'{word}'")
