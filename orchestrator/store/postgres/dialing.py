"""Makes connections from a URL, or with the settings of a user's engine."""

import threading
from typing import Any

import psycopg
import sqlalchemy
from sqlalchemy import URL, Engine, NullPool
from sqlalchemy.exc import ArgumentError, DBAPIError

from orchestrator.errors import InvalidInput

# Without these, a server that vanishes is waited for for hours. The URL's own options win.
_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "3",
    "tcp_user_timeout": "30000",
    "fallback_application_name": "orchestrator",
}
_MAX_LENT = 8


class Dialer:
    def __init__(self, source: URL | Engine, name: str) -> None:
        self._source = source
        self._name = name
        self._pool: sqlalchemy.Pool | None = None
        self._lender: Engine | None = None
        self._lock = threading.Lock()

    def is_at(self, url: URL) -> bool:
        """Whether that URL plainly names this database too. An engine's may leave all that to a hook."""
        own = self._source.url if isinstance(self._source, Engine) else self._source
        return bool(own.database) and _address(url) == _address(own)

    def dial(self) -> psycopg.Connection[Any]:
        if self._pool is None:
            try:
                self._pool = _pool_for(self._source)
            except ArgumentError as error:
                raise InvalidInput(f"The options in the URL of {self._name} are wrong: {error}") from None
        try:
            pooled = self._pool.connect()
        except UnicodeError as error:
            raise psycopg.OperationalError("its host's name is not one that could be resolved") from error
        except DBAPIError as error:
            # SQLAlchemy asks a pool's first connection some questions, and wraps what those raise.
            raise error.orig or error from None
        raw: psycopg.Connection[Any] = pooled.driver_connection  # type: ignore[assignment]
        pooled.detach()
        raw.rollback()
        raw.autocommit, raw.prepare_threshold = True, None
        if raw.info.encoding != "utf-8":
            raw.execute("SET client_encoding = 'UTF8'")
        return raw

    def lender(self) -> Engine:
        with self._lock:
            self._lender = self._lender or self.engine(
                pool_size=_MAX_LENT, max_overflow=0, pool_timeout=None, pool_pre_ping=True
            )
            return self._lender

    def close(self) -> None:
        if self._lender is not None:
            self._lender.dispose()

    def engine(self, **pooling: Any) -> Engine:
        return sqlalchemy.create_engine(
            "postgresql+psycopg://", creator=self.dial, isolation_level="READ COMMITTED", **pooling
        )


def _address(url: URL) -> tuple[object, ...]:
    return url.host, url.port, url.database, *(url.query.get(name) for name in ("host", "port", "dbname"))


def _pool_for(source: URL | Engine) -> sqlalchemy.Pool:
    """We keep the connections that it makes, so a user's engine lends us its settings and not its pool."""
    if isinstance(source, Engine):
        if source.dialect.driver == "psycopg" and not source.dialect.is_async:
            return source.pool.recreate()
        source = source.url
    # asyncpg's name for it.
    options = {"sslmode" if name == "ssl" else name: value for name, value in source.query.items()}
    url = source.set(drivername="postgresql+psycopg", query=_DEFAULTS | options)
    connect_args = {"prepare_threshold": None, "client_encoding": "utf8"}
    return sqlalchemy.create_engine(
        url, poolclass=NullPool, connect_args=connect_args, use_native_hstore=False
    ).pool
