"""This module turns a URL, a path, a SQLAlchemy engine or `ORCHESTRATOR_DB` into a `Database`."""

import os
import re
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias
from urllib.parse import unquote, urlsplit

from sqlalchemy import URL, Engine
from sqlalchemy.exc import ArgumentError

from orchestrator.errors import InvalidInput, missing_extra, short_repr
from orchestrator.limits import check_name, is_unicode
from orchestrator.store.database import Database
from orchestrator.store.postgres import url as postgres_url
from orchestrator.store.sqlite.database import SqliteDatabase

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

Location: TypeAlias = "str | os.PathLike[str] | URL | Engine | AsyncEngine"

DEFAULT_URL = "sqlite:///orchestrator.db"
_ADVICE = "Give a file's path, or a URL such as sqlite:///orders.db or postgresql://user:password@host/name."
# Text that looks like a URL or a connection string. As a path, it could put a password in a file's name.
_NOT_A_PATH = re.compile(
    r"://|^\s*postgres(ql)?(\+\w+)?(:|//)|^[^/\\][^/\\:]*:[^/\\]*@|(^|\s)(host|dbname|password)=", re.I
)
_MAX_SCHEMA_BYTES = 63


def database_at(location: "Location | None", schema: str | None = None) -> Database:
    """Returns the `Database` for a URL, a path or a SQLAlchemy engine, without any I/O.

    `schema` names a PostgreSQL schema, and is ignored on SQLite. A URL's own `?schema=` overrides it.
    """
    if location is None:
        location = os.environ.get("ORCHESTRATOR_DB", DEFAULT_URL)
        if not location.strip():
            raise InvalidInput(f"ORCHESTRATOR_DB is set, but empty. {_ADVICE} Unset it to use {DEFAULT_URL}.")
    location = getattr(location, "sync_engine", location)
    if isinstance(location, Engine | URL) or (isinstance(location, str) and _NOT_A_PATH.search(location)):
        url = _parse_url(location.url if isinstance(location, Engine) else location)
        engine = location if isinstance(location, Engine) else None
        if url.get_backend_name() == "sqlite":
            return (
                _sqlite_database(_path_in_url(url))
                if engine is None
                else _sqlite_database(_path_of_engine(engine), engine)
            )
        return _postgres_database(url, engine, schema)
    if isinstance(location, str | os.PathLike) and os.fspath(location).strip():
        return _sqlite_database(os.fspath(location))
    raise InvalidInput(f"{short_repr(location)} does not name a database. {_ADVICE}")


def is_named_by_environment(database: Database, schema: str | None) -> bool:
    """Returns whether the environment variable `ORCHESTRATOR_DB` points to this database.

    `schema` is the PostgreSQL schema to assume if the variable's URL names none.
    """
    try:
        return "ORCHESTRATOR_DB" in os.environ and _identity(database_at(None, schema)) == _identity(database)
    except InvalidInput:
        return False


def _identity(database: Database) -> object:
    """Returns a key by which to tell whether two paths or URLs name the same database.

    The key ignores symlinks, the user name, and whether a default such as the port is written out.
    """
    if isinstance(database, SqliteDatabase):
        return os.path.realpath(database.name)
    url = postgres_url.parse(database.name)
    return (
        {
            ("localhost" if host in ("127.0.0.1", "::1") else host, port or postgres_url.DEFAULT_PORT)
            for host, port in postgres_url.hosts_of(url)
        },
        url.query.get("dbname", url.database),
        url.query.get("schema", "public"),
    )


def _parse_url(location: str | URL) -> URL:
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


def _sqlite_database(path: str, engine: Engine | None = None) -> Database:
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


def _path_of_engine(engine: Engine) -> str:
    """Returns the path of the SQLite file that a SQLAlchemy engine opens.

    If the engine's URL has the option `uri`, the path is extracted from a `file:` URI.
    """
    [path], options = engine.dialect.create_connect_args(engine.url)
    if not (options.get("uri") and path.startswith("file:")):
        return str(path)
    uri = urlsplit(path)
    return ":memory:" if "mode=memory" in uri.query else unquote(uri.path)


def _path_in_url(url: URL) -> str:
    if url.host or url.username:
        raise InvalidInput(f"A SQLite URL has three slashes before a relative path. {_ADVICE}")
    if url.query:
        raise InvalidInput(f"A SQLite URL takes no options here, but has {', '.join(url.query)}. {_ADVICE}")
    return url.database or ":memory:"


def _postgres_database(url: URL, engine: Engine | None, schema: str | None) -> Database:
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
    safe_options = {name: value for name, value in url.query.items() if name in ("host", "port", "dbname")}
    name = url.set(drivername="postgresql", query=safe_options | ({"schema": schema} if schema else {}))
    source = engine or url.difference_update_query(["schema"])
    return PostgresDatabase(source, postgres_url.without_password(name), schema)
