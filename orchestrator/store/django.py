"""This module recognises Django's database connections, and closes the stale ones around each task.

It never imports Django, and is used only if the application has imported Django itself.
"""

import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any


def is_in_use() -> bool:
    """Returns whether the application has imported Django's ORM."""
    # Another thread may be halfway through importing it.
    return hasattr(sys.modules.get("django.db"), "connections")


def is_connection(session: object) -> bool:
    """Returns whether `session` is one of `django.db.connections`, or the proxy `django.db.connection`."""
    base = sys.modules.get("django.db.backends.base.base")
    return is_in_use() and (
        session is sys.modules["django.db"].connection
        or (base is not None and isinstance(session, base.BaseDatabaseWrapper))
    )


@contextmanager
def fresh_connections(_: object = None) -> Iterator[None]:
    """Closes this thread's broken and expired connections around the block, as Django does for a request."""
    for connection in _idle_connections():
        connection.close_if_unusable_or_obsolete()
        # Django would notice a dropped connection only when a query fails, which would cost an attempt.
        if connection.connection is not None and not connection.is_usable():
            connection.close()
    try:
        yield
    finally:
        for connection in _idle_connections():
            connection.close_if_unusable_or_obsolete()


@asynccontextmanager
async def own_thread(_: object = None) -> AsyncIterator[None]:
    """Gives Django's async ORM a thread of its own for the block, and then closes that thread's connections.

    All calls of `sync_to_async` in the block use that thread.
    """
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
    """Returns this thread's Django connections that are outside any `atomic` block.

    A connection inside such a block must be left alone. It belongs to application code that is running a step
    in its own thread.
    """
    if not sys.modules["django.conf"].settings.configured:
        return []
    connections = sys.modules["django.db"].connections.all(initialized_only=True)
    return [each for each in connections if not each.in_atomic_block]
