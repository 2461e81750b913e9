"""What each route checks before it reads a body: that its subject exists, and that the token reaches it.

A route that is not listed here refuses a narrowed token.
"""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.concurrency import run_in_threadpool

from orchestrator.app.access import Access
from orchestrator.app.service import Service

# It is given the route's path parameter, or empty text.
Rule = Callable[[Service, Access, str], Awaitable[object]]


async def _refused(service: Service, access: Access, name: str) -> None:
    access.require_all("use this route, which belongs to no one saga or queue")


async def _passed(service: Service, access: Access, name: str) -> None:
    """Lets the request through to a route that narrows its own work, or that shows nobody's data."""


def _looking_up(check: Callable[[Access, str], object], *, has_body: bool = False) -> Rule:
    """Without a body to spare, only a narrowed token needs the look, since the route makes its own."""

    async def rule(service: Service, access: Access, name: str) -> None:
        if has_body or access.caller.reach is not None:
            await run_in_threadpool(check, access, name)

    return rule


def _each(rule: Rule, start: str, *ends: str) -> dict[str, Rule]:
    return {start + end: rule for end in ends}


_RUN, _DECISION = "/api/v1/runs/{id}", "/api/v1/decisions/{id}"
_read_run = _looking_up(Access.run)

RULES: dict[str, Rule] = {
    **_each(Service.claim_of, "POST /api/v1/claims/{id}/", "heartbeat", "complete", "fail", "release"),
    **_each(_read_run, f"GET {_RUN}", "", "/result", "/events", "/replay", "/frames", "/diff"),
    **_each(_read_run, f"GET {_RUN}", "/explanation", "/brief", "/mermaid"),
    "GET /console/data/runs/{id}": _read_run,
    **_each(
        _looking_up(partial(Access.run, change=True), has_body=True),
        f"POST {_RUN}/",
        "signals",
        "cancel",
        "rerun",
    ),
    **_each(_looking_up(Access.decision), f"GET {_DECISION}", "", "/explanation"),
    **_each(
        _looking_up(Access.decision, has_body=True),
        f"POST {_DECISION}/",
        "ballots",
        "proposals",
        "bids",
        "decline",
    ),
    f"POST {_DECISION}/override": _looking_up(partial(Access.decision, change=True), has_body=True),
    "GET /api/v1/escalations/{id}": _looking_up(Access.check_escalation),
    "POST /api/v1/escalations/{id}/resolve": _looking_up(
        partial(Access.check_escalation, change=True), has_body=True
    ),
    "GET /api/v1/queues/{name}": _looking_up(Access.check_queue),
    **_each(
        _looking_up(partial(Access.check_queue, change=True)),
        "POST /api/v1/queues/{name}/",
        "pause",
        "resume",
    ),
    # These check what their bodies name.
    **_each(_passed, "POST /api/v1/", "claims", "runs", "run-batches", "tasks", "resolutions"),
    "POST /mcp": _passed,
    # These leave out what the token does not reach.
    **_each(_passed, "GET /api/v1/", "runs", "events", "escalations", "decisions", "queues"),
    **_each(_passed, "GET /", "metrics", "console/data/runs", "console/data/session"),
    # These have no data.
    **_each(_passed, "GET /", "openapi.json", "console/static/{name}"),
    "POST /sign-out": _passed,
    # These are shared by all sagas and queues.
    **_each(_refused, "GET /api/v1/", "facts", "facts/{key}", "fact-history/{key}", "fact-batches"),
    **_each(_refused, "GET /api/v1/", "markers", "markers/{key}", "replay", "artifacts/{hash}", "export"),
    **_each(_refused, "GET /api/v1/", "workers", "breakers", "schedules", "triggers", "views"),
    **_each(_refused, "POST /api/v1/", "fact-batches", "markers/{key}/claim", "markers/{key}/release"),
    **_each(_refused, "POST /api/v1/", "votes", "consensuses", "auctions"),
    **_each(_refused, "POST /api/v1/", "views/{name}/rebuild", "verify", "rebuild", "compact"),
    **_each(_refused, "PUT /api/v1/", "facts/{key}", "schedules/{name}"),
    **_each(_refused, "DELETE /api/v1/", "schedules/{name}", "triggers/{saga}", "views/{name}"),
    "GET /console/data/overview": _refused,
}


def rule_of(method: str, path: str) -> Rule:
    return RULES.get(f"{method} {path}", _refused)
