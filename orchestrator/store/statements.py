"""Statements are written with SQLAlchemy Core. Each database compiles them once, for its driver."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic_core import to_json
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


class Statement:
    """`once`: it was built for one use, and is not worth preparing."""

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
    """Many rows in one statement. A row with the same key takes over the columns `replace`, or sums `add`."""

    def __init__(
        self, table: Table, *, skip: int = 0, replace: tuple[str, ...] = (), add: tuple[str, ...] = ()
    ) -> None:
        self.table = table
        self.columns = list(table.columns)[skip:]
        self.replace = replace
        self.add = add


# The database gives each event its position.
APPEND = Insert(EVENTS, skip=1)
PLACE = Insert(EVENTS)


def as_text(parameters: dict[str, Any]) -> dict[str, Any]:
    """Lists and dicts become JSON, in place."""
    for name, value in parameters.items():
        if type(value) in (list, dict):
            parameters[name] = to_json(value).decode()
    return parameters


def columns_from(table: Table, first: str) -> tuple[str, ...]:
    names = table.columns.keys()
    return tuple(names[names.index(first) :])


def unindexed(column: ColumnElement[str]) -> ColumnElement[str]:
    """Returns the column's text as an expression, so that no planner searches the column's index for it."""
    return column.concat(constant(""))


def has_text(column: ColumnElement[str], part: ColumnElement[str] | str) -> ColumnElement[bool]:
    """Returns the condition that the column contains `part`. `LIKE` would ignore case on SQLite."""
    return func.replace(column, part, constant("")) != column


class _Among(FunctionElement[bool]):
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
    """`column = value`, for a query that is ordered by this column and the next of one index.

    On PostgreSQL it is a range, so that only that index gives the order, whatever the statistics say.
    SQLite searches by the next column only after an equality.
    """

    inherit_cache = True


@compiles(leads_with)
def _compile_leads_with(element: leads_with, compiler: SQLCompiler, **options: Any) -> str:
    column, value = (compiler.process(part, **options) for part in element.clauses)
    if compiler.dialect.name == "sqlite":
        return f"({column} = {value})"
    return f"({column} >= {value} AND {column} <= {value})"


class size_of(FunctionElement[int]):
    """Roughly a text's bytes, by what is cheapest: PostgreSQL would unpack it to count its characters."""

    inherit_cache = True


@compiles(size_of)
def _compile_size(element: size_of, compiler: SQLCompiler, **options: Any) -> str:
    name = "length" if compiler.dialect.name == "sqlite" else "octet_length"
    return f"{name}({compiler.process(element.clauses, **options)})"


def among(column: ColumnElement[Any], name: str) -> ColumnElement[bool]:
    """`column IN` a list that is passed as one parameter, so its length meets no limit."""
    return _Among(column, bindparam(name, type_=Text))


def begins_with(column: ColumnElement[Any]) -> ColumnElement[bool]:
    """A range, whose parameters `bounds` gives. `LIKE` would read the users' text as a pattern."""
    return and_(column >= bindparam("low"), column < bindparam("high"))


def bounds(kind: str, prefix: str = "", after: str | None = None) -> dict[str, str]:
    """For the streams of this kind whose names begin with `prefix`, and sort after `after`."""
    low = prefix if after is None else max(prefix, f"{after}\x01")
    return {"low": kind + low, "high": kind + prefix + "\U0010ffff" * (MAX_NAME_CHARS + 1)}


def delete_unless_held(table: Table, *conditions: ColumnElement[bool]) -> Delete:
    """For tidying, which must never wait: rows that another transaction holds are left for next time."""
    keys = select(*table.primary_key).where(*conditions).with_for_update(skip_locked=True).correlate(None)
    return delete(table).where(tuple_(*table.primary_key).in_(keys))


def indexed(query: S, table: Table, index: str) -> S:
    """SQLite's own choice changes with its version, and to a full scan after an ANALYZE of small tables."""
    return query.with_hint(table, f"INDEXED BY {table.name}_{index}", "sqlite")


def in_phase(query: S, phase: str, index: str | None = None) -> S:
    """Of the tasks in this phase, through the partial index that holds only them."""
    return indexed(query.where(TASKS.c.phase == constant(phase)), TASKS, index or phase)


def constant(word: str) -> ColumnElement[str]:
    """One of our own words, written into the SQL: a partial index is not used for a parameter."""
    return literal_column(f"'{word}'")
