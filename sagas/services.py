"""The fleet, the warehouse and the payments service, each a SQLite database of its own.

Every operation takes a key and is safe to repeat. An undo marks its key even if nothing was taken under it
yet, so a request from a frozen worker that arrives after the undo is declined.
"""

import sqlite3
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from sagas.weather import Weather

TRUCKS = {f"TRK-{number:03}": 24 for number in range(1, 121)}
STOCK = {"FLOUR": 900, "OLIVE-OIL": 700, "COFFEE": 600, "PAPER": 800, "SAFFRON": 3}
CREDIT_CENTS = {
    "Alder Bakery": 40_000_000,
    "Birch Cafés": 40_000_000,
    "Cedar Stores": 40_000_000,
    "Dogwood Deli": 25_000,
}

_TABLES = (
    "accounts (name TEXT PRIMARY KEY, opening INTEGER NOT NULL, free INTEGER NOT NULL CHECK (free >= 0))",
    "holds (key TEXT PRIMARY KEY, account TEXT NOT NULL, amount INTEGER NOT NULL)",
    "undone (key TEXT PRIMARY KEY)",
)


class Declined(Exception):
    """The service's answer is no."""


class Ledger:
    """Accounts of something (space, pallets, cents), and what each key holds of them."""

    tables: tuple[str, ...] = _TABLES

    def __init__(self, path: Path, opening: Mapping[str, int]) -> None:
        self._db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        self._lock = threading.Lock()
        with self._transaction() as db:
            for table in self.tables:
                db.execute(f"CREATE TABLE IF NOT EXISTS {table}")
            accounts = [(name, amount, amount) for name, amount in opening.items()]
            db.executemany("INSERT OR IGNORE INTO accounts VALUES (?, ?, ?)", accounts)

    def give_back(self, *, key: str) -> None:
        with self._transaction() as db:
            db.execute("INSERT OR IGNORE INTO undone VALUES (?)", (key,))
            held = db.execute("DELETE FROM holds WHERE key = ? RETURNING amount, account", (key,)).fetchall()
            db.executemany("UPDATE accounts SET free = free + ? WHERE name = ?", held)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _take(self, account: str | None, amount: int, key: str, otherwise: str) -> str:
        """From that account, or with None from the first that has enough. Returns its name."""
        with self._transaction(unless_undone=key) as db:
            found = db.execute("SELECT account FROM holds WHERE key = ?", (key,)).fetchone()
            if found is None:
                found = db.execute(
                    "SELECT name FROM accounts WHERE free >= ? AND name = coalesce(?, name) ORDER BY name",
                    (amount, account),
                ).fetchone()
                if found is None:
                    raise Declined(otherwise)
                db.execute("UPDATE accounts SET free = free - ? WHERE name = ?", (amount, found[0]))
                db.execute("INSERT INTO holds VALUES (?, ?, ?)", (key, found[0], amount))
            return str(found[0])

    @contextmanager
    def _transaction(self, unless_undone: str | None = None) -> Iterator[sqlite3.Connection]:
        with self._lock, self._db as db:
            db.execute("BEGIN IMMEDIATE")
            if (
                unless_undone
                and db.execute("SELECT 1 FROM undone WHERE key = ?", (unless_undone,)).fetchone()
            ):
                raise Declined("this request has been undone")
            yield db


class Fleet(Ledger):
    tables = (*_TABLES, "dispatches (key TEXT PRIMARY KEY, plate TEXT NOT NULL, order_id TEXT NOT NULL)")

    def reserve(self, pallets: int, *, key: str) -> str:
        return self._take(None, pallets, key, f"no truck has room for {pallets} pallets")

    def dispatch(self, plate: str, order_id: str, *, key: str) -> None:
        with self._transaction(unless_undone=key) as db:
            db.execute("INSERT OR IGNORE INTO dispatches VALUES (?, ?, ?)", (key, plate, order_id))

    def recall(self, *, key: str) -> None:
        with self._transaction() as db:
            db.execute("INSERT OR IGNORE INTO undone VALUES (?)", (key,))
            db.execute("DELETE FROM dispatches WHERE key = ?", (key,))


class Warehouse(Ledger):
    def allocate(self, sku: str, pallets: int, *, key: str) -> None:
        self._take(sku, pallets, key, f"out of stock: {pallets} pallets of {sku}")


class Payments(Ledger):
    def charge(self, customer: str, cents: int, *, key: str) -> None:
        self._take(customer, cents, key, f"card declined for {customer}")


class Services:
    def __init__(self, folder: Path, weather_url: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.weather = Weather(weather_url)
        self.fleet = Fleet(folder / "fleet.db", TRUCKS)
        self.warehouse = Warehouse(folder / "warehouse.db", STOCK)
        self.payments = Payments(folder / "payments.db", CREDIT_CENTS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for ledger in (self.fleet, self.warehouse, self.payments):
            ledger.close()
