"""This module finds where a workflow's own function reads the real clock, draws a random value or does I/O.

A replay shows such a call only if its value happens to change what the function does next, and cannot tell
where the call is. So Python's profiling hook watches the function's calls of built-in functions.
"""

import io
import random
import socket
import sqlite3
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType
from typing import Any, Literal, NamedTuple

from orchestrator import current_attempt
from orchestrator.testing.fault_injection.side_effects import is_library_file

Kind = Literal["clock", "sleep", "random", "io"]

_CLOCKS = {f"{name}{unit}" for name in ("time", "monotonic", "perf_counter") for unit in ("", "_ns")}
_CURRENT_DATES = {"now", "utcnow", "today"}
# These read the clock only if they are given no time, and the hook cannot see a built-in's arguments.
_CLOCKS_BY_DEFAULT = {"localtime", "gmtime", "ctime", "asctime", "strftime"}
_DRAWS = {"random", "getrandbits"}
_SENDS = {"connect", "connect_ex", "send", "sendall", "sendto", "sendmsg"}
_QUERIES = {"execute", "executemany", "executescript"}
_WRITES = {"write", "writelines"}
_SYSTEM_CALLS = {
    **dict.fromkeys(("fork_exec", "posix_spawn", "system"), "starts a process"),
    **dict.fromkeys(("mkdir", "remove", "rename", "replace", "rmdir", "unlink"), "changes a file"),
}
_NAMES = {
    *(*_CLOCKS, *_CURRENT_DATES, *_CLOCKS_BY_DEFAULT, *_DRAWS, "urandom", "seed", "sleep"),
    *(*_SENDS, *_QUERIES, *_WRITES, *_SYSTEM_CALLS),
}
_FILES = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO
_SHARED_GENERATOR: object = random.random.__self__  # type: ignore[attr-defined]

# A call of one of these packages' functions counts as the user's own draw or reading of the clock.
_SOURCES = "random", "secrets", "uuid"
# What happens inside these packages says nothing about a workflow.
_HARMLESS = "logging", "importlib", "warnings", "pdb", "bdb"
# These read the clock for their own timeouts, and call the user's code without changing its meaning.
_CONTROL_FLOW = "asyncio", "concurrent", "contextlib", "functools", "queue", "threading"
# These modules call a workflow's function, and run the asyncio tasks that it creates.
_ENTRY_MODULES = "orchestrator.worker.attempt", "orchestrator.worker.task_activity"

_ADVICE: dict[Kind, str] = {
    "clock": "A replay of the function would get another time. Use ctx.now(), or read the clock in a step.",
    "sleep": "That holds a thread, and a replay of the function would sleep again. Use ctx.sleep().",
    "random": "A replay of the function would get another value. Use ctx.random() or ctx.uuid(), or draw it "
    "in a step.",
    "io": "A replay of the function would do that again, and nothing would undo it. Move it into a step.",
}


class ImpureCall(NamedTuple):
    """An `ImpureCall` is a call in a workflow's function that a replay would not repeat faithfully.

    `line` is the file and line of the user's code that made it. `is_certain` is false for a reading or a
    draw that the function may never see, such as one inside a library.
    """

    kind: Kind
    what: str
    line: str
    is_certain: bool

    def __str__(self) -> str:
        return f"{self.what} at {self.line}"

    @property
    def advice(self) -> str:
        return _ADVICE[self.kind]


class _Watchers(threading.local):
    """`_Watchers` counts the functions that are being watched in one thread."""

    count = 0


_watchers = _Watchers()


@contextmanager
def watching() -> Iterator[None]:
    """Reports the impure calls that this thread makes for an attempt to its `ctx.note_impure_call`.

    A profiler that is running keeps the hook, and then nothing is reported.
    """
    _count_watchers(1)
    try:
        yield
    finally:
        _count_watchers(-1)


@contextmanager
def not_watching() -> Iterator[None]:
    """Interrupts a `watching` block, while its function is paused and the thread does other work."""
    _count_watchers(-1)
    try:
        yield
    finally:
        _count_watchers(1)


def _count_watchers(change: int) -> None:
    _watchers.count += change
    if sys.getprofile() in (None, _on_event):
        sys.setprofile(_on_event if _watchers.count > 0 else None)


def _on_event(frame: FrameType, event: str, function: Any) -> None:
    if event == "c_call" and function.__name__ in _NAMES and (found := _classify(function, frame)):
        note = getattr(current_attempt.current.get(), "note_impure_call", None)
        if note and (call := _locate(*found, frame, is_certain=function.__name__ not in _CLOCKS_BY_DEFAULT)):
            note(call)


def _classify(function: Any, frame: FrameType) -> tuple[Kind, str] | None:
    """Returns the kind of a built-in function's impurity, with a description, or None if it has none."""
    name, owner = function.__name__, function.__self__
    kind = type(owner)
    module = owner.__name__ if kind is ModuleType else None
    if module == "time":
        return "sleep" if name == "sleep" else "clock", f"calls time.{name}()"
    if name in _CURRENT_DATES and issubclass(kind, type):
        return "clock", f"calls {owner.__name__}.{name}()"
    if module in ("posix", "nt", "_posixsubprocess"):
        if name == "urandom":
            return "random", "calls os.urandom()"
        return ("io", _SYSTEM_CALLS[name]) if name in _SYSTEM_CALLS else None
    if name in _DRAWS and owner is _SHARED_GENERATOR:
        return "random", f"calls random.{name}()"
    if name == "seed" and frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
        return "random", "seeds a generator by chance"
    # A thread wakes an event loop through a socket.
    if name in _SENDS and issubclass(kind, socket.socket) and frame.f_code.co_name != "_write_to_self":
        return "io", "uses the network"
    if name in _QUERIES and issubclass(kind, sqlite3.Connection | sqlite3.Cursor):
        return "io", "uses a database"
    if name in _WRITES and issubclass(kind, _FILES) and owner not in (sys.stdout, sys.stderr):
        return "io", "writes to a file"
    return None


def _locate(kind: Kind, what: str, innermost: FrameType, *, is_certain: bool) -> ImpureCall | None:
    """Finds the user's line that has led to an impure call. Returns None if the call is not the workflow's.

    That is so if the engine is between the two, as it is for a checkpoint's function or a validator.
    """
    line, frame = "", innermost
    while (module := str(frame.f_globals.get("__name__"))) not in _ENTRY_MODULES:
        package, code = module.partition(".")[0], frame.f_code
        if package == "orchestrator" or package in _HARMLESS or frame.f_back is None:
            return None
        if _is_users(frame, package):
            line = line or f"{code.co_filename}:{frame.f_lineno}"
        elif kind == "io" or (line and package in _CONTROL_FLOW):
            pass
        elif package in _CONTROL_FLOW:
            return None
        elif package in _SOURCES and not line:
            what = f"calls {package}.{'Random' if code.co_name == '__init__' else code.co_name}()"
        else:
            is_certain = False
        frame = frame.f_back
    return ImpureCall(kind, what, line, is_certain) if line else None


def _is_users(frame: FrameType, package: str) -> bool:
    """Returns whether a frame runs the user's code. The workflow's own package may be an installed one."""
    code = frame.f_code
    # A dataclass's constructor is generated, so it has no line to show.
    if code.co_filename == "<string>" and code.co_name == "__init__":
        return False
    own_package = getattr(current_attempt.current.get(), "own_package", None)
    return package == own_package or not (
        package in sys.stdlib_module_names or is_library_file(code.co_filename)
    )
