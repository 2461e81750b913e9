"""This module has the routes that verify, archive and export the event log, and rebuild its projections.

A server runs only one of these operations at a time.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from starlette.responses import Response, StreamingResponse

from orchestrator.app import server_operations
from orchestrator.errors import Refused
from orchestrator.http.openapi_schema_names import schema_name
from orchestrator.http.parameters import Duration, RequestBody
from orchestrator.http.permissions import OPERATE, unrestricted_only
from orchestrator.http.responses import json_response
from orchestrator.http.routing import Call, CallContext, RouteGroup
from orchestrator.maintenance.compact import Compaction
from orchestrator.maintenance.rebuild import Rebuild
from orchestrator.maintenance.verify import Verification

# Client generators name their classes after this tag, so it must not change.
routes = RouteGroup("upkeep")

_JSON_LINES = "application/x-ndjson"


@schema_name("Verify")
class VerifyBody(RequestBody):
    """This body has the options for checking the event log for damage.

    `digest` is the hash of the log that an earlier check returned. With it, the check also finds out whether
    any event that existed then has been lost or changed.
    """

    digest: str | None = None
    files: bool = True


@schema_name("Compact")
class CompactBody(RequestBody):
    """This body says how long ago a run must have ended for its events to be moved to the archive."""

    older_than: Duration = "7d"
    failures_older_than: Duration | None = None


@routes("POST /verify", OPERATE, unrestricted_only, Verification)
def verify(call: Call, body: VerifyBody) -> Response:
    """Checks the event log for damage, and checks that the projections agree with the log."""
    with _one_at_a_time(call):
        return json_response(call.app.verify(**body.keywords()))


@routes("POST /rebuild", OPERATE, unrestricted_only, Rebuild)
def rebuild(call: Call) -> Response:
    """Rebuilds the projections from the event log."""
    with _one_at_a_time(call):
        return json_response(call.app.rebuild())


@routes("POST /compact", OPERATE, unrestricted_only, Compaction)
def compact(call: Call, body: CompactBody) -> Response:
    """Moves the events of old runs into the application's archive. The request cannot name another folder."""
    with _one_at_a_time(call):
        return json_response(call.app.compact(**body.keywords("older_than", "failures_older_than")))


@routes("GET /export", OPERATE, unrestricted_only, responses={200: {"content": {_JSON_LINES: {}}}})
def export(call: Call, run: str | None = None, files: bool = True) -> Response:
    """Exports the event log, or one run and its related runs, in the format of `orchestrator import`."""
    # The export goes through a file, so that a slow client does not keep a database snapshot open.
    file = tempfile.TemporaryFile()  # noqa: SIM115
    try:
        with _one_at_a_time(call):
            _refuse_sealed_bids(call, run)
            call.app.export(file, run=run, files=files)
            # A bid may have come before the export's snapshot was taken.
            _refuse_sealed_bids(call, run)
    except BaseException:
        file.close()
        raise
    return StreamingResponse(
        _chunks(file), headers={"Content-Length": str(file.tell())}, media_type=_JSON_LINES
    )


def _refuse_sealed_bids(call: CallContext, run: str | None) -> None:
    """Refuses to export the whole log while an auction is open, since that would reveal its sealed bids.

    Leaving the bids out would produce a file that cannot be imported. The export of a single run contains no
    auctions, so it is always allowed.
    """
    if run is None and (auction := server_operations.open_auction_with_bids(call.app)) is not None:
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
def _one_at_a_time(call: CallContext) -> Iterator[None]:
    if not call.server.maintenance_lock.acquire(blocking=False):
        raise Refused(
            "This server is busy with a verify, rebuild, compaction or export. Ask again when that is over."
        )
    try:
        yield
    finally:
        call.server.maintenance_lock.release()
