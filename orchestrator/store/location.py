"""Which database is meant: from a URL, an engine, a bare path or the environment, without any I/O."""

import os
import re
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias
from urllib.parse import unquote, urlsplit

from sqlalchemy import URL, Engine
from sqlalchemy.exc import ArgumentError

from orchestrator.errors import InvalidInput, missing_extra, shown
from orchestrator.limits import check_name, is_unicode
from orchestrator.store import postgres_url
from orchestrator.store.database import Database
from orchestrator.store.sqlite.database import SqliteDatabase

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

Location: TypeAlias = "str | os.PathLike[str] | URL | Engine | AsyncEngine"

DEFAULT_URL = "sqlite:///orchestrator.db"
_ADVICE = "Give a file's path, or a URL such as sqlite:///orders.db or postgresql://user:password@host/name."
# Taken for a path, any of these would become a file with a password in its name.
_NOT_A_PATH = re.compile(
    r"://|^\s*postgres(ql)?(\+\w+)?(:|//)|^[^/\\][^/\\:]*:[^/\\]*@|(^|\s)(host|dbname|password)=", re.I
)
_MAX_SCHEMA_BYTES = 63
_POSTGRES_PORT = "5432"


def database_at(location: "Location | None", schema: str | None = None) -> Database:
    """A URL's own `?schema=` wins over `schema`, which SQLite has no use for."""
    if location is None:
        location = os.environ.get("ORCHESTRATOR_DB", DEFAULT_URL)
        if not location.strip():
            raise InvalidInput(f"ORCHESTRATOR_DB is set, but empty. {_ADVICE} Unset it to use {DEFAULT_URL}.")
    location = getattr(location, "sync_engine", location)
    if isinstance(location, Engine | URL) or (isinstance(location, str) and _NOT_A_PATH.search(location)):
        url = _read(location.url if isinstance(location, Engine) else location)
        engine = location if isinstance(location, Engine) else None
        if url.get_backend_name() == "sqlite":
            return _file(_path_in(url)) if engine is None else _file(_path_of(engine), engine)
        return _server(url, engine, schema)
    if isinstance(location, str | os.PathLike) and os.fspath(location).strip():
        return _file(os.fspath(location))
    raise InvalidInput(f"{shown(location)} does not name a database. {_ADVICE}")


def is_named_by_environment(database: Database, schema: str | None) -> bool:
    """Whether `ORCHESTRATOR_DB` names it too, for an application with this `schema`."""
    try:
        return "ORCHESTRATOR_DB" in os.environ and _identity(database_at(None, schema)) == _identity(database)
    except InvalidInput:
        return False


def _identity(database: Database) -> object:
    """The same for names that differ only in a link, a user, or how a default is spelt."""
    if isinstance(database, SqliteDatabase):
        return os.path.realpath(database.name)
    url = postgres_url.parse(database.name)
    return (
        {
            ("localhost" if host in ("127.0.0.1", "::1") else host, port or _POSTGRES_PORT)
            for host, port in postgres_url.hosts_of(url)
        },
        url.query.get("dbname", url.database),
        url.query.get("schema", "public"),
    )


def _read(location: str | URL) -> URL:
    # The text may hold a password, so no error repeats it.
    try:
        url = postgres_url.parse(location.strip()) if isinstance(location, str) else location
    except (ArgumentError, ValueError):
        raise InvalidInput(f"The database URL cannot be read. {_ADVICE}") from None
    if url.get_backend_name() not in ("sqlite", "postgresql", "postgres"):
        raise InvalidInput(f"This runs on SQLite or PostgreSQL, not {url.get_backend_name()!r}. {_ADVICE}")
    if (
        url.password is not None
        and isinstance(location, str)
        and location.count("@", location.find(":", location.find("//"))) > 1
    ):
        raise InvalidInput("The database URL's password seems to hold an @. Write that as %40.")
    return url


def _file(path: str, engine: Engine | None = None) -> Database:
    if "\0" in path:
        raise InvalidInput(f"The database's path holds a NUL character. {_ADVICE}")
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        raise InvalidInput(
            f"The database's path holds a character that no file's name can. {_ADVICE}"
        ) from None
    if path == ":memory:":
        return SqliteDatabase(None)
    return SqliteDatabase(Path(os.path.expanduser(path)).absolute(), engine)  # noqa: PTH111


def _path_of(engine: Engine) -> str:
    """The options in an engine's URL are its driver's, and one of them makes the path a URI."""
    [path], options = engine.dialect.create_connect_args(engine.url)
    if not (options.get("uri") and path.startswith("file:")):
        return str(path)
    uri = urlsplit(path)
    return ":memory:" if "mode=memory" in uri.query else unquote(uri.path)


def _path_in(url: URL) -> str:
    if url.host or url.username:
        raise InvalidInput(f"A SQLite URL has three slashes before a relative path. {_ADVICE}")
    if url.query:
        raise InvalidInput(f"A SQLite URL takes no options here, but has {', '.join(url.query)}. {_ADVICE}")
    return url.database or ":memory:"


def _server(url: URL, engine: Engine | None, schema: str | None) -> Database:
    try:
        from orchestrator.store.postgres.database import PostgresDatabase
    except ImportError as error:
        raise missing_extra("PostgreSQL", "psycopg", "postgres") from error
    # libpq would stop reading at a NUL, and so connect as someone else or to another database.
    parts = (
        url.username,
        url.password,
        url.host,
        url.database,
        *url.query,
        *chain(*url.normalized_query.values()),
    )
    if "\0" in (text := "".join(str(part) for part in parts if part)) or not is_unicode(text):
        raise InvalidInput(f"The database URL holds a NUL character, or bytes that are not text. {_ADVICE}")
    given = url.query.get("schema", schema)
    schema = None if given is None else check_name(given, "The schema's name")
    if schema is not None and len(schema.encode()) > _MAX_SCHEMA_BYTES:
        raise InvalidInput(
            f"The schema's name {schema!r} is longer than PostgreSQL's {_MAX_SCHEMA_BYTES} bytes."
        )
    # Other options may be secrets.
    shown = {name: value for name, value in url.query.items() if name in ("host", "port", "dbname")}
    name = url.set(drivername="postgresql", query=shown | ({"schema": schema} if schema else {}))
    source = engine or url.difference_update_query(["schema"])
    return PostgresDatabase(source, postgres_url.shown(name), schema)
