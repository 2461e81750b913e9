"""Reads the databases of `sagas/back_office.py` from outside, as an auditor would."""

import sqlite3
from contextlib import closing
from pathlib import Path

FOLDER = Path("back-office")
RICH, POOR = "Alder Bakery", "Dogwood Deli"


def query(service, statement, *values):
    with closing(sqlite3.connect(FOLDER / f"{service}.db", isolation_level=None)) as db:
        return db.execute(statement, values).fetchall()


def charges():
    return query("payments", "SELECT account, amount FROM holds ORDER BY rowid")


def held_stock():
    return query("warehouse", "SELECT account, amount FROM holds ORDER BY rowid")


def mail_to(recipient):
    return [
        text
        for (text,) in query("outbox", "SELECT text FROM mail WHERE recipient = ? ORDER BY rowid", recipient)
    ]


def reset():
    """Puts the services back as they began. They may not have been opened yet."""
    if FOLDER.exists():
        for service in ("payments", "warehouse"):
            for statement in (
                "DELETE FROM holds",
                "DELETE FROM undone",
                "UPDATE accounts SET free = opening",
            ):
                query(service, statement)
        query("outbox", "DELETE FROM mail")
