"""The long jobs on the record. A server does one at a time."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from starlette.responses import Response, StreamingResponse

from orchestrator.coordination.decisions import queries as decision_queries
from orchestrator.coordination.decisions.handle import close_overdue
from orchestrator.errors import Refused
from orchestrator.http.parameters import Body, Duration
from orchestrator.http.responses import answer
from orchestrator.http.routing import OPERATE, Call, CallContext, Routes
from orchestrator.maintenance.compact import Compaction
from orchestrator.maintenance.rebuild import Rebuild
from orchestrator.maintenance.verify import Verification

routes = Routes("upkeep")

_LINES = "application/x-ndjson"


class Verify(Body):
    digest: str | None = None
    files: bool = True


class Compact(Body):
    older_than: Duration = "7d"
    failures_older_than: Duration | None = None


@routes("POST /verify", OPERATE, Verification)
def verify(call: Call, body: Verify) -> Response:
    with _alone(call):
        return answer(call.app.verify(**body.keywords()))


@routes("POST /rebuild", OPERATE, Rebuild)
def rebuild(call: Call) -> Response:
    with _alone(call):
        return answer(call.app.rebuild())


@routes("POST /compact", OPERATE, Compaction)
def compact(call: Call, body: Compact) -> Response:
    """Into the application's archive. A caller cannot name another folder."""
    with _alone(call):
        return answer(call.app.compact(**body.keywords("older_than", "failures_older_than")))


@routes("GET /export", OPERATE, also={200: {"content": {_LINES: {}}}})
def export(call: Call, run: str | None = None, files: bool = True) -> Response:
    """The log, or one run and its relatives, for `orchestrator import`."""
    # Through a file, so that a slow reader holds no snapshot of the database open.
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with _alone(call):
            _refuse_sealed_bids(call, run)
            call.app.export(file, run=run, files=files)
            # A bid may have come before the export's snapshot was taken.
            _refuse_sealed_bids(call, run)
    except BaseException:
        file.close()
        raise
    return StreamingResponse(_chunks(file), headers={"Content-Length": str(file.tell())}, media_type=_LINES)


def _refuse_sealed_bids(call: CallContext, run: str | None) -> None:
    """An export without the bids would not import. That of one run has no decisions."""
    if run is None:
        close_overdue(call.app._runtime.author)
        if (auction := call.app._runtime.database.read(decision_queries.open_auction_with_bids)) is not None:
            raise Refused(
                f"Auction {auction!r} is open, and an export would show its sealed bids. Ask again when it "
                "has closed, or run `orchestrator export` on the database."
            )


def _chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(256 * 1024):
            yield chunk


@contextmanager
def _alone(call: CallContext) -> Iterator[None]:
    if not call.site.upkeep.acquire(blocking=False):
        raise Refused(
            "This server is in a verify, rebuild, compaction or export. Ask again when that is over."
        )
    try:
        yield
    finally:
        call.site.upkeep.release()
