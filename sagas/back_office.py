"""The services and steps that the subscription, the approval, the cart and the batch share.

Payments, stock and outgoing mail each have a SQLite database in `BACK_OFFICE_DIR` (default: `back-office`).
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from orchestrator import Context, Permanent, step
from sagas.services import CREDIT_CENTS, STOCK, Declined, Payments, Warehouse


class Outbox:
    """An `Outbox` keeps each message once, however often it is sent under the same key."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._execute("CREATE TABLE IF NOT EXISTS mail (key TEXT PRIMARY KEY, recipient TEXT, text TEXT)")

    def send(self, recipient: str, text: str, *, key: str) -> None:
        self._execute("INSERT OR IGNORE INTO mail VALUES (?, ?, ?)", key, recipient, text)

    def _execute(self, statement: str, *values: str) -> None:
        with closing(sqlite3.connect(self._path, timeout=60, isolation_level=None)) as db:
            db.execute(statement, values)


@dataclass
class BackOffice:
    payments: Payments
    warehouse: Warehouse
    outbox: Outbox


Office = Context[object, BackOffice]


@contextmanager
def back_office() -> Iterator[BackOffice]:
    folder = Path(os.environ.get("BACK_OFFICE_DIR", "back-office"))
    folder.mkdir(parents=True, exist_ok=True)
    with (
        closing(Payments(folder / "payments.db", CREDIT_CENTS)) as payments,
        closing(Warehouse(folder / "warehouse.db", STOCK)) as warehouse,
    ):
        yield BackOffice(payments, warehouse, Outbox(folder / "outbox.db"))


@step
def charge(ctx: Office, account: str, cents: int) -> None:
    try:
        ctx.deps.payments.charge(account, cents, key=ctx.idempotency_key)
    except Declined as answer:
        raise Permanent(str(answer)) from None


@charge.compensate
def refund(ctx: Office, result: None) -> None:
    ctx.deps.payments.give_back(key=ctx.forward_key)


# A message that cannot be sent is no reason to undo a payment.
@step(on_failure="skip")
def mail(ctx: Office, recipient: str, text: str) -> None:
    ctx.deps.outbox.send(recipient, text, key=ctx.idempotency_key)
