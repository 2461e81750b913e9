"""What a run was, and why."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Query
from starlette.responses import Response

from orchestrator import parsing
from orchestrator.errors import NotFound
from orchestrator.events import artifacts
from orchestrator.history.explain import Explanation
from orchestrator.history.replay import Change, Frame
from orchestrator.history.snapshot_at import Moment
from orchestrator.http.parameters import AfterNumber, At, Limit, Name
from orchestrator.http.responses import Entry, answer, page
from orchestrator.http.routing import LOOK_UP, READ, Call, Routes
from orchestrator.queries.run_status import RunStatus
from orchestrator.store.files import FolderUnavailable, MissingFile

routes = Routes("past")


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@routes("GET /runs/{id}/replay", READ, RunStatus)
def replay(call: Call, id: Name, at: At = None) -> Response:
    """The status then, from its events alone."""
    return answer(call.app.get(id).replay(parsing.point(at, "at")))


@routes("GET /runs/{id}/frames", READ, list[Frame])
def frames(call: Call, id: Name, after: AfterNumber = 0, until: At = None, limit: Limit = 100) -> Response:
    """Each event, with what it changed."""
    found = call.app.get(id)._frames(after, parsing.point(until, "until"))
    entries: Iterator[Entry] = ((frame.event.version, frame) for frame in found)
    return page(call.request, entries, limit)


@routes("GET /runs/{id}/diff", READ, list[Change])
def diff(call: Call, id: Name, before: str, after: At = None) -> Response:
    """What differs between two versions or times."""
    first = parsing.point(before, "before")
    assert first is not None
    return answer(call.app.get(id).diff(first, parsing.point(after, "after")))


@routes("GET /runs/{id}/explanation", READ, Explanation)
def explain(call: Call, id: Name, at: At = None) -> Response:
    """Why it stands as it does, what it waits for, and where its time went."""
    return answer(call.app.get(id).explain(parsing.point(at, "at")))


@routes("GET /runs/{id}/brief", LOOK_UP, Text)
def brief(call: Call, id: Name, max_chars: Annotated[int, Query(ge=1, le=1_000_000)] = 2000) -> Response:
    """For a model's context, with failures and open work first."""
    return answer(Text(call.app.get(id).brief(max_chars)))


@routes("GET /runs/{id}/mermaid", READ, Text)
def mermaid(call: Call, id: Name) -> Response:
    """Its graph, as a Mermaid flowchart."""
    return answer(Text(call.app.get(id).mermaid()))


@routes("GET /replay", READ, Moment)
def replay_all(
    call: Call, at: Annotated[str, Query(description="A time with its zone.")], limit: Limit = 100
) -> Response:
    """The whole system then: what was queued, and who held what."""
    return answer(call.app.replay(parsing.time(at, "at"), limit=limit))


@routes("GET /artifacts/{hash}", LOOK_UP, Any)
def get_artifact(call: Call, hash: Name) -> Response:
    """A large result, by the hash in its reference."""
    if not artifacts.is_hash(hash):
        raise NotFound("An artifact's hash has 64 hexadecimal digits.")
    try:
        return Response(
            call.app._runtime.host.storage.artifacts.shelf.get(hash, ""), media_type="application/json"
        )
    except FolderUnavailable:
        raise
    except MissingFile as error:
        raise NotFound(str(error)) from None
