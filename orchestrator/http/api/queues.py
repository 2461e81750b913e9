"""Queues, workers, breakers, schedules, triggers and views."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from starlette.responses import Response

from orchestrator.app import operations
from orchestrator.coordination.facts.queries import TriggerStatus
from orchestrator.http.parameters import After, Body, Expected, Limit, Name
from orchestrator.http.responses import answer, page, versioned
from orchestrator.http.routing import OPERATE, READ, Call, CallContext, Routes
from orchestrator.limits import check_name
from orchestrator.queries.queues import QueueStatus
from orchestrator.queries.registers import BreakerStatus, ScheduleStatus
from orchestrator.queries.views import ViewStatus
from orchestrator.queries.workers import WorkerStatus

routes = Routes("operations")


class Schedule(Body):
    saga: str
    input: Any = None
    cron: str
    timezone: str = "UTC"


@routes("GET /queues", READ, list[QueueStatus])
def list_queues(call: Call, after: After = None, limit: Limit = 1000) -> Response:
    return _by_name(
        call, [each for each in call.app.queues() if call.access.sees_queue(each.name)], after, limit
    )


@routes("GET /queues/{name}", READ, QueueStatus)
def get_queue(call: Call, name: Name) -> Response:
    """Its version is that of its settings and its pause, and not of its counts."""
    status = operations.queue(call.app, check_name(name, "The queue's name"))
    return answer(status, headers={"ETag": f'"{status.version}"'})


@routes("POST /queues/{name}/pause", OPERATE, QueueStatus)
def pause(call: Call, name: Name, expected: Expected) -> Response:
    """Nobody claims from it until it is resumed. Running tasks finish."""
    call.app.pause(name, expected_version=expected)
    return versioned(call.request, operations.queue(call.app, name))


@routes("POST /queues/{name}/resume", OPERATE, QueueStatus)
def resume(call: Call, name: Name, expected: Expected) -> Response:
    call.app.resume(name, expected_version=expected)
    return versioned(call.request, operations.queue(call.app, name))


@routes("GET /workers", READ, list[WorkerStatus])
def list_workers(call: Call, after: After = None, limit: Limit = 1000) -> Response:
    """Workers and agents that were alive within the last hour or so."""
    return _by_name(call, call.app.workers(), after, limit)


@routes("GET /breakers", READ, list[BreakerStatus])
def list_breakers(call: Call, after: After = None, limit: Limit = 1000) -> Response:
    return _by_name(call, call.app.breakers(), after, limit)


@routes("GET /schedules", READ, list[ScheduleStatus])
def list_schedules(call: Call, after: After = None, limit: Limit = 1000) -> Response:
    return _by_name(call, call.app.schedules(), after, limit)


@routes("PUT /schedules/{name}", OPERATE, status=204)
def schedule(call: Call, name: Name, body: Schedule) -> None:
    call.app.schedule(name, **body.keywords())


@routes("DELETE /schedules/{name}", OPERATE, status=204)
def unschedule(call: Call, name: Name) -> None:
    call.app.unschedule(name)


@routes("GET /triggers", READ, list[TriggerStatus])
def list_triggers(call: Call, after: After = None, limit: Limit = 1000) -> Response:
    return _by_name(call, call.app.triggers(), after, limit, "saga")


@routes("DELETE /triggers/{saga}", OPERATE, status=204)
def remove_trigger(call: Call, saga: Name) -> None:
    call.app.remove_trigger(saga)


@routes("GET /views", READ, list[ViewStatus])
def list_views(call: Call, after: After = None, limit: Limit = 1000) -> Response:
    return _by_name(call, call.app.views(), after, limit)


@routes("POST /views/{name}/rebuild", OPERATE, status=204)
def rebuild_view(call: Call, name: Name) -> None:
    """Whoever runs it next resets it, and reads the log again."""
    call.app.view(name).rebuild()


@routes("DELETE /views/{name}", OPERATE, status=204)
def remove_view(call: Call, name: Name, force: bool = False) -> None:
    call.app.view(name).remove(force=force)


def _by_name(
    call: CallContext, found: Sequence[Any], after: str | None, limit: int, field: str = "name"
) -> Response:
    name_of = attrgetter(field)
    entries = ((name_of(each), each) for each in sorted(found, key=name_of) if name_of(each) > (after or ""))
    return page(call.request, entries, limit)
