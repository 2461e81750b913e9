"""Notices a commit that the server reports as done, though it gave up waiting for a synchronous standby."""

from typing import Any

import psycopg
from psycopg.errors import Diagnostic


class Unconfirmed(psycopg.OperationalError):
    def __init__(self) -> None:
        super().__init__("its wait for a synchronous standby was cancelled")


class Confirmation:
    """Only a warning says so. It has no code of its own, and its words may be translated."""

    def __init__(self, raw: psycopg.Connection[Any]) -> None:
        self.was_cancelled = False
        raw.add_notice_handler(self.hear)

    def hear(self, notice: Diagnostic) -> None:
        self.was_cancelled |= notice.source_function == "SyncRepWaitForLSN"
