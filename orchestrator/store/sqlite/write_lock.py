"""Checks that the file can be written, and finds who keeps its write lock."""

import re
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from orchestrator.clock import steady
from orchestrator.store.database import BLOCKING_S, Blocker
from orchestrator.store.sqlite import driver

# SQLite's writer locks this byte of the `-shm` file.
_WRITE_BYTE = 120


def blockers(path: Path) -> list[Blocker]:
    """Whoever may not write the file cannot tell, and gets none."""
    with suppress(sqlite3.Error), closing(driver.connect(path, create=False)) as raw:
        if _is_stuck(raw):
            detail = (
                f"{_holder(path)} has held the database's write lock for over {BLOCKING_S:.0f} s, so nothing "
                "can be stored. It has a transaction open, or is stopped."
            )
            return [Blocker(detail, "write lock", BLOCKING_S, [], stops_all=True)]
    return []


def try_write(path: Path) -> None:
    """Commits a page as it was, on a new connection, which also finds a file that is gone or read-only."""
    with closing(driver.connect(path, create=False)) as raw:
        if _is_stuck(raw):
            raise sqlite3.OperationalError(f"its write lock has been held for over {BLOCKING_S:.0f} s")
        if raw.in_transaction:
            [(version,)] = raw.execute("PRAGMA user_version")
            raw.execute(f"PRAGMA user_version = {version}")
            raw.execute("COMMIT")


def _is_stuck(raw: sqlite3.Connection) -> bool:
    """False once it has the lock itself, or has seen another connection commit."""
    deadline, seen = steady() + BLOCKING_S, raw.execute("PRAGMA data_version").fetchall()
    raw.execute(driver.IMPATIENCE)
    while steady() < deadline:
        try:
            raw.execute("BEGIN IMMEDIATE")
            return False
        except sqlite3.OperationalError as error:
            if not driver.is_busy(error):
                raise
        time.sleep(0.005)
        if raw.execute("PRAGMA data_version").fetchall() != seen:
            return False
    return True


def _holder(path: Path) -> str:
    """Linux lists the locks. Opening the file to ask would release those that this process has on it."""
    with suppress(OSError):
        inode = Path(f"{path.resolve()}-shm").stat().st_ino
        locks = Path("/proc/locks").read_text()
        for pid, first, last in re.findall(rf"POSIX +ADVISORY +WRITE +(\d+) \S+:{inode} (\d+) (\d+)", locks):
            if int(first) <= _WRITE_BYTE <= int(last) and pid != "0":
                return f"Process {pid}"
    return "Another connection"
