"""One SQLite connection, as the layers above use it."""

import sqlite3
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import chain
from typing import Any

from pydantic_core import to_json

from orchestrator.store.statements import Insert, Statement

Row = tuple[Any, ...]

# Rows go many to a statement: `executemany` gives up the GIL at each row, and a busy step then keeps it.
# Sizes come from a short list, so that few statements are prepared. All stay under SQLite's parameter limit.
_SIZES = (*range(1, 21), 32, 64, 96, 256)


class Connection:
    def __init__(self, raw: sqlite3.Connection) -> None:
        self.raw = raw

    def rows(self, statement: Statement, **parameters: Any) -> list[Row]:
        """Run a statement. A list or a dict is passed as JSON."""
        return self._execute(statement, parameters).fetchall()

    def any_row(self, statement: Statement, test: Callable[[Row], bool], **parameters: Any) -> bool:
        """Reads no further than the first row that passes."""
        with closing(self._execute(statement, parameters)) as cursor:
            return any(map(test, cursor))

    def insert(self, statement: Insert, rows: Sequence[Row]) -> int:
        """Returns the key that was generated for the last row."""
        done = last = 0
        while done < len(rows):
            size = _SIZES[bisect_right(_SIZES, len(rows) - done) - 1]
            values = list(chain.from_iterable(rows[done : done + size]))
            last = self.raw.execute(statement.sql(size), values).lastrowid or 0
            done += size
        return last

    def _execute(self, statement: Statement, parameters: dict[str, Any]) -> sqlite3.Cursor:
        sql, bound = statement.compiled
        for name, value in parameters.items():
            if type(value) in (list, dict):
                parameters[name] = to_json(value).decode()
        return self.raw.execute(sql, bound | parameters)
