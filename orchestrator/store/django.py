"""Finds and tends the connections of Django, which is used only once the application has imported it."""

import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any


def is_in_use() -> bool:
    # Another thread may be halfway through importing it.
    return hasattr(sys.modules.get("django.db"), "connections")


def is_connection(session: object) -> bool:
    """Whether it is one of `django.db.connections`, or the proxy `django.db.connection`."""
    base = sys.modules.get("django.db.backends.base.base")
    return is_in_use() and (
        session is sys.modules["django.db"].connection
        or (base is not None and isinstance(session, base.BaseDatabaseWrapper))
    )


@contextmanager
def fresh_connections(_: object = None) -> Iterator[None]:
    """Closes this thread's broken and expired connections before and after, as Django does for a request."""
    for connection in _idle_connections():
        connection.close_if_unusable_or_obsolete()
        # Django would find a dropped one only by a query that fails, and that would cost an attempt.
        if connection.connection is not None and not connection.is_usable():
            connection.close()
    try:
        yield
    finally:
        for connection in _idle_connections():
            connection.close_if_unusable_or_obsolete()


@asynccontextmanager
async def own_thread(_: object = None) -> AsyncIterator[None]:
    """Gives `sync_to_async`, and so the async ORM, a thread whose connections are closed at the end."""
    asgiref = sys.modules["asgiref.sync"]
    async with asgiref.ThreadSensitiveContext():
        try:
            yield
        finally:
            await asgiref.sync_to_async(_close_all)()


def _close_all() -> None:
    for connection in _idle_connections():
        connection.close()


def _idle_connections() -> list[Any]:
    """One in an `atomic` block belongs to whoever is running the attempt in their own thread."""
    if not sys.modules["django.conf"].settings.configured:
        return []
    connections = sys.modules["django.db"].connections.all(initialized_only=True)
    return [each for each in connections if not each.in_atomic_block]
