"""This module checks SQLite: its version, whether the file can be written, and who holds the write lock."""

import re
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from orchestrator.backoff import Backoff
from orchestrator.store.database import BLOCKING_S, Blocker, Finding
from orchestrator.store.sqlite.connection import NO_BUSY_TIMEOUT, connect, is_busy

# JSON functions are built in from this version on.
_OLDEST_VERSION = (3, 38, 0)
# SQLite's writer locks this byte of the `-shm` file.
_WRITE_LOCK_BYTE = 120
_RETRY_S = 0.005


def check_version(version: tuple[int, int, int]) -> Finding:
    """Reports whether this version of SQLite is too old, or has the bug that can lose a commit."""
    name = f"SQLite {'.'.join(map(str, version))}"
    if version < _OLDEST_VERSION:
        return Finding("sqlite", "fault", f"{name} is too old. Use a Python with SQLite 3.38 or later.")
    if version >= (3, 51, 3) or (3, 50, 7) <= version < (3, 51, 0) or (3, 44, 6) <= version < (3, 45, 0):
        return Finding("sqlite", "ok", f"{name}.")
    return Finding(
        "sqlite",
        "warning",
        f"{name} can lose a commit that races a checkpoint (fixed in 3.51.3). This package avoids the race. "
        "Set PRAGMA wal_autocheckpoint = 0 on any connection of your own that writes to this file.",
    )


def find_blockers(path: Path) -> list[Blocker]:
    """Reports a connection that has held SQLite's write lock for long.

    The check has to try the lock, so it reports nothing if this process may not write to the file.
    """
    with suppress(sqlite3.Error), closing(connect(path, create=False)) as raw:
        if _is_write_lock_stuck(raw):
            detail = (
                f"{_describe_lock_holder(path)} has held the database's write lock for over "
                f"{BLOCKING_S:.0f} s, so nothing can be stored. It has a transaction open, or is stopped."
            )
            return [Blocker(detail, "write lock", BLOCKING_S, [], stops_all=True)]
    return []


def try_write(path: Path) -> None:
    """Commits a write that changes nothing.

    It uses a new connection, to notice a deleted or read-only file.
    """
    with closing(connect(path, create=False)) as raw:
        if _is_write_lock_stuck(raw):
            raise sqlite3.OperationalError(f"its write lock has been held for over {BLOCKING_S:.0f} s")
        if raw.in_transaction:
            [(version,)] = raw.execute("PRAGMA user_version")
            raw.execute(f"PRAGMA user_version = {version}")
            raw.execute("COMMIT")


def _is_write_lock_stuck(raw: sqlite3.Connection) -> bool:
    """Tries to take SQLite's write lock, and returns whether another connection is stuck holding it.

    That is so if `BLOCKING_S` passes in which the lock is never free and nobody commits.
    """
    backoff = Backoff(BLOCKING_S, shortest_s=_RETRY_S, longest_s=_RETRY_S)
    data_version = raw.execute("PRAGMA data_version").fetchall()
    raw.execute(NO_BUSY_TIMEOUT)
    while not backoff.has_expired:
        try:
            raw.execute("BEGIN IMMEDIATE")
            return False
        except sqlite3.OperationalError as error:
            if not is_busy(error):
                raise
        backoff.pause()
        if raw.execute("PRAGMA data_version").fetchall() != data_version:
            return False
    return True


def _describe_lock_holder(path: Path) -> str:
    """Names the process that holds the write lock, on Linux.

    This reads `/proc/locks`, since opening and closing the file would release this process's own locks on it.
    """
    with suppress(OSError):
        inode = Path(f"{path.resolve()}-shm").stat().st_ino
        locks = Path("/proc/locks").read_text()
        for pid, first, last in re.findall(rf"POSIX +ADVISORY +WRITE +(\d+) \S+:{inode} (\d+) (\d+)", locks):
            if int(first) <= _WRITE_LOCK_BYTE <= int(last) and pid != "0":
                return f"Process {pid}"
    return "Another connection"
