"""Notices a commit that the server reports as done, though it gave up waiting for a synchronous standby."""

from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
from psycopg.errors import Diagnostic


class Unconfirmed(psycopg.OperationalError):
    def __init__(self) -> None:
        super().__init__("its wait for a synchronous standby was cancelled")


class Confirmation:
    """Only a warning says so. It has no code of its own, and its words may be translated."""

    def __init__(self) -> None:
        self.was_cancelled = False

    def hear(self, notice: Diagnostic) -> None:
        self.was_cancelled |= notice.source_function == "SyncRepWaitForLSN"


@contextmanager
def listening(raw: object) -> Iterator[Confirmation | None]:
    """Gives None for the connection of another driver, which does not show a warning's source."""
    if not isinstance(raw, psycopg.BaseConnection):
        yield None
        return
    raw.add_notice_handler((confirmation := Confirmation()).hear)
    try:
        yield confirmation
    finally:
        raw.remove_notice_handler(confirmation.hear)
