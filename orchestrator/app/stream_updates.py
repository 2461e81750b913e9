"""This module reads a run's output stream for the servers and the command line, in bounded updates."""

import asyncio
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic_core import to_json

from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.streams import StreamReader
from orchestrator.clock import steady
from orchestrator.limits import check_name
from orchestrator.queries.chunks import StreamPage
from orchestrator.store import stream_links
from orchestrator.store.connection import Connection

# An update has at least one chunk, and no more of them than fit in this many bytes.
MAX_UPDATE_BYTES = 4 * 1024 * 1024
# Measuring this many chunks takes about a millisecond, which an event loop can spare.
_FEW_CHUNKS = 1_000


@dataclass(frozen=True, slots=True)
class StreamUpdate:
    """An update is what has changed in an output stream since a cursor.

    First drop the last `retracted` chunks that you have, since their attempt failed, and then add `chunks`.
    Pass `cursor` as `after` to get the next update. `ended` says that the run has ended and nothing follows.
    """

    retracted: int
    chunks: list[Any]
    cursor: str
    ended: bool

    @property
    def is_empty(self) -> bool:
        return not (self.retracted or self.chunks or self.ended)


class UpdateReader:
    """An `UpdateReader` reads one output stream of a run from the cursor `after`. It queues nothing."""

    def __init__(
        self, app: Orchestrator, run_id: str, name: str, after: str | None, max_bytes: int | None = None
    ) -> None:
        self._runtime, self._max_bytes = app._runtime, max_bytes or MAX_UPDATE_BYTES
        self._reader = StreamReader(app._runtime, check_name(run_id, "The id"), name, after)
        # This is true if the last update has left out chunks that were already written.
        self.is_behind = False

    @property
    def cursor(self) -> str:
        """The cursor after the last update that was returned."""
        return str(self._reader.cursor)

    def read(self, wait_s: float | None) -> StreamUpdate:
        """Returns the next update, which is empty if nothing has changed within `wait_s`."""
        return self._update_of(self._reader.page(wait_s))

    async def aread(self, wait_s: float) -> StreamUpdate:
        """The async counterpart of `read`. It occupies no thread while it waits."""
        page = await self._reader.apage(wait_s)
        if len(page.chunks) <= _FEW_CHUNKS:
            return self._update_of(page)
        return await asyncio.to_thread(self._update_of, page)

    def _update_of(self, page: StreamPage) -> StreamUpdate:
        values, size, self.is_behind = list[Any](), 0, False
        for chunk in page.chunks:
            if (size := size + len(to_json(chunk.value)) + 1) > self._max_bytes and values:
                # The rest is read again when it is wanted, so that a slow reader holds little memory.
                cursor, self.is_behind = page.chunks[len(values) - 1].cursor, True
                self._reader = StreamReader(self._runtime, self._reader.run_id, self._reader.name, cursor)
                return StreamUpdate(len(page.dropped), values, cursor, ended=False)
            values.append(chunk.value)
        return StreamUpdate(len(page.dropped), values, str(page.cursor), page.has_ended)


class LinkedStream(NamedTuple):
    """This is the one stream that a link lets its holder read, until `expires_at` on the clock `steady`."""

    run_id: str
    name: str
    expires_at: float


def linked_stream(connection: Connection, secret: str) -> LinkedStream | None:
    """Returns the stream of the link that has this secret, unless the link has expired."""
    if (link := stream_links.find(connection, secret)) is None:
        return None
    began = steady()
    return LinkedStream(link.run, link.name, began + (link.until_us - connection.now_us()) / 1e6)
