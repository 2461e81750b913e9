"""This module wraps SQLAlchemy Core clauses as reusable statements, and has helpers for writing them.

The helpers produce SQL that uses the intended index on both SQLite and PostgreSQL.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from sqlalchemy import (
    ColumnElement,
    Delete,
    Executable,
    Integer,
    Select,
    Table,
    Text,
    and_,
    bindparam,
    delete,
    func,
    literal_column,
    select,
    tuple_,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

from orchestrator.limits import MAX_NAME_CHARS
from orchestrator.store.tables import EVENTS, TASKS

S = TypeVar("S", bound=Select[*tuple[Any, ...]])
R = TypeVar("R", bound=NamedTuple)

# A new run's `origin` is at least this until its first event has a position in the log. Such a run sorts
# after all stored runs.
PROVISIONAL_ORIGIN = 2**62


class Statement:
    """A statement holds a SQLAlchemy clause, and caches its compiled SQL for each kind of database.

    Pass `once` for a statement that runs too seldom to be worth preparing on PostgreSQL.
    """

    def __init__(self, clause: Executable, *, once: bool = False) -> None:
        self.clause: Any = clause
        self.once = once
        self.compiled: dict[Hashable, Any] = {}


class Query(Statement, Generic[R]):
    """A query is a statement whose rows `Connection.fetch` returns as instances of a `NamedTuple`.

    The fields of `row_type` must be in the order of the selected columns.
    """

    def __init__(self, row_type: type[R], clause: Executable, *, once: bool = False) -> None:
        super().__init__(clause, once=once)
        if isinstance(clause, Select) and not once:
            assert len(clause.selected_columns) == len(row_type._fields), f"columns of {row_type.__name__}"
        # This does what `row_type._make` does, without a Python call for each row.
        self.make_row: Callable[[tuple[Any, ...]], R] = partial(tuple.__new__, row_type)


class Insert:
    """An `Insert` describes how `Connection.insert` writes many rows to a table in one statement.

    The rows omit the table's first `skip` columns. If a row with the same primary key exists, its columns in
    `replace` are overwritten, and its columns in `add` are increased by the new values.

    On PostgreSQL, a provisional value in the column `origin` is replaced by the position of the first event
    of the row's stream. So a new run's rows can be sent before that position is known.
    """

    def __init__(
        self, table: Table, *, skip: int = 0, replace: tuple[str, ...] = (), add: tuple[str, ...] = ()
    ) -> None:
        self.table = table
        self.columns = list(table.columns)[skip:]
        self.replace = replace
        self.add = add


# An append omits the first column, so that the database assigns each event's position.
APPEND = Insert(EVENTS, skip=1)
INSERT_AT_POSITIONS = Insert(EVENTS)


def columns_from(table: Table, first: str) -> tuple[str, ...]:
    """Returns the names of a table's columns, from the column `first` to the last."""
    names = table.columns.keys()
    return tuple(names[names.index(first) :])


def unindexed(column: ColumnElement[str]) -> ColumnElement[str]:
    """Wraps a text column in an expression of equal value, so that the planner cannot use its index."""
    return column.concat(constant(""))


def has_text(column: ColumnElement[str], part: ColumnElement[str] | str) -> ColumnElement[bool]:
    """Returns the condition that the column contains `part`. `LIKE` would ignore case on SQLite."""
    return func.replace(column, part, constant("")) != column


class _Among(FunctionElement[bool]):
    """This SQL condition tests whether a column's value is in a JSON list."""

    inherit_cache = True


@compiles(_Among)
def _compile_among(element: _Among, compiler: SQLCompiler, **options: Any) -> str:
    column, items = (compiler.process(part, **options) for part in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"({column} IN (SELECT value FROM json_each({items})))"
    values = f"ARRAY(SELECT json_array_elements_text(CAST({items} AS json)))"
    is_number = isinstance(next(iter(element.clauses)).type, Integer)
    return f"({column} = ANY({f'CAST({values} AS bigint[])' if is_number else values}))"


class leads_with(FunctionElement[bool]):
    """This SQL condition means `column = value`, for the first column of the index that should order a query.

    On PostgreSQL it is written as a range, which makes the planner take the order from that index, whatever
    the statistics say. On SQLite it stays an equality, without which SQLite would not search by the index's
    next column.
    """

    inherit_cache = True


@compiles(leads_with)
def _compile_leads_with(element: leads_with, compiler: SQLCompiler, **options: Any) -> str:
    column, value = (compiler.process(part, **options) for part in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"({column} = {value})"
    return f"({column} >= {value} AND {column} <= {value})"


class size_of(FunctionElement[int]):
    """This SQL function gives a text's approximate size, in whichever unit the database counts cheaply.

    SQLite counts characters. PostgreSQL counts bytes, since it would decompress the text to count characters.
    """

    inherit_cache = True


@compiles(size_of)
def _compile_size(element: size_of, compiler: SQLCompiler, **options: Any) -> str:
    name = "length" if compiler.dialect.name == "sqlite" else "octet_length"
    return f"{name}({compiler.process(element.clauses, **options)})"


def among(column: ColumnElement[Any], name: str) -> ColumnElement[bool]:
    """Returns the SQL condition that the column's value is in a list.

    The list is passed as a single JSON parameter called `name`, so it can be of any length.
    """
    return _Among(column, bindparam(name, type_=Text))


def begins_with(column: ColumnElement[Any]) -> ColumnElement[bool]:
    """Returns the SQL condition that a column begins with a prefix. `bounds` computes its parameters.

    The condition is a range, since `LIKE` would read a user's text as a pattern.
    """
    return and_(column >= bindparam("low"), column < bindparam("high"))


def bounds(kind: str, prefix: str = "", after: str | None = None) -> dict[str, str]:
    """Returns the lower and upper bound of a range of stream names, as the parameters of `begins_with`.

    A stream's name is a `kind`, such as "run:", followed by an id. The range covers the ids that begin with
    `prefix` and sort after `after`.
    """
    low = prefix if after is None else max(prefix, f"{after}\x01")
    return {"low": kind + low, "high": kind + prefix + "\U0010ffff" * (MAX_NAME_CHARS + 1)}


def delete_unless_locked(table: Table, *conditions: ColumnElement[bool]) -> Delete:
    """Returns a DELETE that skips the rows which another transaction has locked, so that it never waits."""
    keys = select(*table.primary_key).where(*conditions).with_for_update(skip_locked=True).correlate(None)
    return delete(table).where(tuple_(*table.primary_key).in_(keys))


def indexed(query: S, table: Table, index: str) -> S:
    """Makes SQLite use this index of the table for a query.

    SQLite's own choice varies with its version, and becomes a full scan after an ANALYZE of small tables.
    """
    return query.with_hint(table, f"INDEXED BY {table.name}_{index}", "sqlite")


def in_phase(query: S, phase: str, index: str | None = None) -> S:
    """Restricts a query to the tasks in one state, such as "ready", and makes it use that state's index."""
    return indexed(query.where(TASKS.c.phase == constant(phase)), TASKS, index or phase)


def constant(word: str) -> ColumnElement[str]:
    """Returns a word as a SQL string literal, since a bound parameter would rule out a partial index.

    The word is not escaped, so never pass user input.
    """
    return literal_column(f"'{word}'")
