"""Where the database is: from a URL, a bare path or the environment, without touching the disk."""

import os
from pathlib import Path

from sqlalchemy import URL, Engine, make_url
from sqlalchemy.exc import ArgumentError

from orchestrator.errors import InvalidInput

Location = str | os.PathLike[str] | URL | Engine

DEFAULT_URL = "sqlite:///orchestrator.db"
_ADVICE = "Give a file's path, or a URL such as sqlite:///orders.db."


def sqlite_path(location: Location | None) -> Path | None:
    """The file's absolute path. None stands for a throwaway database."""
    if location is None:
        location = os.environ.get("ORCHESTRATOR_DB") or DEFAULT_URL
    if isinstance(location, Engine):
        location = location.url
    if isinstance(location, URL) or (isinstance(location, str) and "://" in location):
        path = _path_in(location)
    elif isinstance(location, str | os.PathLike) and os.fspath(location).strip():
        path = os.fspath(location)
    else:
        raise InvalidInput(f"{location!r} does not name a database. {_ADVICE}")
    if "\0" in path:
        raise InvalidInput(f"The database's path holds a NUL character. {_ADVICE}")
    return None if path == ":memory:" else Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


def _path_in(location: str | URL) -> str:
    try:
        url = make_url(location)
    except (ArgumentError, ValueError):
        # It may hold a password, so it is not repeated.
        raise InvalidInput(f"The database URL cannot be read. {_ADVICE}") from None
    if url.get_backend_name() != "sqlite":
        raise InvalidInput(f"This release runs on SQLite, not {url.get_backend_name()!r}. {_ADVICE}")
    if url.host or url.username:
        raise InvalidInput(f"A SQLite URL has three slashes before a relative path. {_ADVICE}")
    if url.query:
        raise InvalidInput(f"A SQLite URL takes no options here, but has {', '.join(url.query)}. {_ADVICE}")
    return url.database or ":memory:"
