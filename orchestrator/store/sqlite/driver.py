"""How SQLite is opened and locked, and what its failures mean to a user."""

import random
import re
import sqlite3
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from orchestrator.clock import steady
from orchestrator.errors import StoreError
from orchestrator.store import file_permissions
from orchestrator.store.database import DROPPED, LOCK_WAIT_S, Finding

T = TypeVar("T")

WAL_BYTES = 4 * 1024 * 1024
DURABILITY = (
    "PRAGMA synchronous = FULL",
    # On macOS, a plain fsync leaves the data in the drive's cache. Elsewhere this does nothing.
    "PRAGMA fullfsync = ON",
    # See `checkpoint`.
    "PRAGMA wal_autocheckpoint = 0",
    f"PRAGMA journal_size_limit = {WAL_BYTES}",
)
# SQLite's own wait backs off to 100 ms, and so starves beside a busy writer. `patiently` waits instead.
IMPATIENCE = "PRAGMA busy_timeout = 0"

_ADVICE = {
    sqlite3.SQLITE_NOTADB: "is not a SQLite database. Check the path",
    sqlite3.SQLITE_CORRUPT: "is damaged. Restore it from a backup",
    sqlite3.SQLITE_FULL: "cannot grow, because the disk is full. Free some space and try again",
    sqlite3.SQLITE_READONLY: "is read-only, or its folder is. Both must be writable",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Its folder must exist, and not be read-only or full",
    sqlite3.SQLITE_IOERR: "could not be read or written. The disk may be full, read-only or failing",
    sqlite3.SQLITE_BUSY: "has been locked by another connection for {wait}. Its process may be stopped",
}
# JSON functions are built in from this version on.
_OLDEST = (3, 38, 0)


def connect(path: Path, *, create: bool) -> sqlite3.Connection:
    if create:
        file_permissions.create_database(path)
    raw = sqlite3.connect(
        f"{path.as_uri()}?mode={'rwc' if create else 'rw'}",
        uri=True,
        timeout=LOCK_WAIT_S,
        isolation_level=None,
        check_same_thread=False,
        cached_statements=256,
    )
    try:
        for pragma in DURABILITY:
            patiently(raw, pragma)
        # For a new file. Each commit writes a few whole pages, so smaller ones make it quicker.
        raw.execute("PRAGMA page_size = 2048")
        raw.execute("PRAGMA temp_store = MEMORY")
    except BaseException:
        raw.close()
        raise
    return raw


def prepare_writer(raw: sqlite3.Connection) -> None:
    (mode,) = patiently(raw, "PRAGMA journal_mode = WAL").fetchone()
    if mode != "wal":
        raise sqlite3.OperationalError("its file system does not support WAL mode")
    raw.execute(IMPATIENCE)


def patiently(raw: sqlite3.Connection, sql: str) -> sqlite3.Cursor:
    """Run a statement that takes a lock, trying often until it is free."""
    return when_free(partial(raw.execute, sql))


def when_free(attempt: Callable[[], T]) -> T:
    deadline = None
    pause_s = 0.000_2
    while True:
        try:
            return attempt()
        except sqlite3.OperationalError as error:
            deadline = deadline or steady() + LOCK_WAIT_S
            if not is_busy(error) or steady() > deadline:
                raise
        time.sleep(pause_s * (0.5 + _jitter.random()))
        # A long wait means many rivals, whose tries would otherwise take the cores from the lock's holder.
        waited_s = steady() - deadline + LOCK_WAIT_S
        pause_s = min(pause_s * 1.5, max(waited_s / 12, 0.002), 0.03)


def checkpoint(writer: sqlite3.Connection, path: Path) -> None:
    """Copy the WAL into the file while holding the write lock.

    Before SQLite 3.51.3, a checkpoint that races another connection's commit can lose that commit. So
    automatic checkpoints are off, and this one runs where no commit can.
    """
    helper = connect(path, create=False)
    try:
        patiently(writer, "BEGIN IMMEDIATE")
        helper.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
    finally:
        writer.rollback()
        helper.close()


def judge_library(version: tuple[int, int, int]) -> Finding:
    name = f"SQLite {'.'.join(map(str, version))}"
    if version < _OLDEST:
        return Finding("sqlite", "fault", f"{name} is too old. Use a Python with SQLite 3.38 or later.")
    if version >= (3, 51, 3) or (3, 50, 7) <= version < (3, 51, 0) or (3, 44, 6) <= version < (3, 45, 0):
        return Finding("sqlite", "ok", f"{name}.")
    return Finding(
        "sqlite",
        "warning",
        f"{name} can lose a commit that races a checkpoint (fixed in 3.51.3). This package avoids the race. "
        "Set PRAGMA wal_autocheckpoint = 0 on any connection of your own that writes to this file.",
    )


def explain(error: BaseException, path: Path | str, wait: str = f"{LOCK_WAIT_S} s") -> StoreError:
    advice = _ADVICE.get(_code(error), "").format(wait=wait)
    if re.match("no such (table|index): orchestrator_", str(error)):
        advice = f"failed: {error}. {DROPPED}"
    return StoreError(f"The database {path} {advice or f'failed: {error}'}.")


def is_busy(error: BaseException) -> bool:
    return _code(error) == sqlite3.SQLITE_BUSY


def _code(error: Any) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


# Our own, so that a user's seeded `random` is left alone.
_jitter = random.Random()
