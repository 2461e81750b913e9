"""This module has the routes for queues, workers, circuit breakers, schedules, triggers and views.

A trigger starts a run when a shared value is written. A view is a user's own projection of the event log.
"""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from starlette.responses import Response

from orchestrator.app import internal_api
from orchestrator.coordination.facts.queries import TriggerStatus
from orchestrator.http.openapi_schema_names import schema_name
from orchestrator.http.parameters import After, ExpectedVersion, Limit, PathName, RequestBody
from orchestrator.http.permissions import (
    OPERATE,
    READ,
    can_change_queue,
    can_read_queue,
    checked_in_route,
    unrestricted_only,
)
from orchestrator.http.responses import json_response, page_response, versioned_response
from orchestrator.http.routing import Call, CallContext, RouteGroup
from orchestrator.limits import check_name
from orchestrator.queries.non_run_streams import BreakerStatus, ScheduleStatus
from orchestrator.queries.queues import QueueStatus
from orchestrator.queries.view_status import ViewStatus
from orchestrator.queries.workers import WorkerStatus

routes = RouteGroup("operations")


@schema_name("Schedule")
class ScheduleBody(RequestBody):
    """This body has a cron expression, and the saga and input to start at those times."""

    saga: str
    input: Any = None
    cron: str
    timezone: str = "UTC"


@routes("GET /queues", READ, checked_in_route, list[QueueStatus])
def list_queues(call: Call, after: After = None, limit: Limit = 1000) -> Response:
    """Lists the queues, with their settings and their counts of tasks."""
    return _sorted_page(
        call, [each for each in call.app.queues() if call.access.may_read_queue(each.name)], after, limit
    )


@routes("GET /queues/{name}", READ, can_read_queue, QueueStatus)
def get_queue(call: Call, name: PathName) -> Response:
    """Returns a queue. Its version changes with its settings and with a pause, but not with its counts."""
    status = internal_api.queue_status(call.app, check_name(name, "The queue's name"))
    return json_response(status, headers={"ETag": f'"{status.version}"'})


@routes("POST /queues/{name}/pause", OPERATE, can_change_queue, QueueStatus)
def pause(call: Call, name: PathName, expected: ExpectedVersion) -> Response:
    """Pauses a queue, so that no task is claimed from it. Tasks that are running still finish."""
    call.app.pause(name, expected_version=expected)
    return versioned_response(call.request, internal_api.queue_status(call.app, name))


@routes("POST /queues/{name}/resume", OPERATE, can_change_queue, QueueStatus)
def resume(call: Call, name: PathName, expected: ExpectedVersion) -> Response:
    """Resumes a paused queue."""
    call.app.resume(name, expected_version=expected)
    return versioned_response(call.request, internal_api.queue_status(call.app, name))


@routes("GET /workers", READ, unrestricted_only, list[WorkerStatus])
def list_workers(call: Call, after: After = None, limit: Limit = 1000) -> Response:
    """Lists the workers and external agents that were alive within about the last hour."""
    return _sorted_page(call, call.app.workers(), after, limit)


@routes("GET /breakers", READ, unrestricted_only, list[BreakerStatus])
def list_breakers(call: Call, after: After = None, limit: Limit = 1000) -> Response:
    """Lists the circuit breakers and their states."""
    return _sorted_page(call, call.app.breakers(), after, limit)


@routes("GET /schedules", READ, unrestricted_only, list[ScheduleStatus])
def list_schedules(call: Call, after: After = None, limit: Limit = 1000) -> Response:
    """Lists the schedules."""
    return _sorted_page(call, call.app.schedules(), after, limit)


@routes("PUT /schedules/{name}", OPERATE, unrestricted_only, status=204)
def schedule(call: Call, name: PathName, body: ScheduleBody) -> None:
    """Creates or replaces a schedule."""
    call.app.schedule(name, **body.keywords())


@routes("DELETE /schedules/{name}", OPERATE, unrestricted_only, status=204)
def unschedule(call: Call, name: PathName) -> None:
    """Removes a schedule."""
    call.app.unschedule(name)


@routes("GET /triggers", READ, unrestricted_only, list[TriggerStatus])
def list_triggers(call: Call, after: After = None, limit: Limit = 1000) -> Response:
    """Lists the triggers, each of which starts a run when a shared fact (a versioned value) is written."""
    return _sorted_page(call, call.app.triggers(), after, limit, "saga")


@routes("DELETE /triggers/{saga}", OPERATE, unrestricted_only, status=204)
def remove_trigger(call: Call, saga: PathName) -> None:
    """Removes the trigger that starts a saga when a shared fact (a versioned value) is written."""
    call.app.remove_trigger(saga)


@routes("GET /views", READ, unrestricted_only, list[ViewStatus])
def list_views(call: Call, after: After = None, limit: Limit = 1000) -> Response:
    """Lists the views (your own projections), and how far each has processed the event log."""
    return _sorted_page(call, call.app.views(), after, limit)


@routes("POST /views/{name}/rebuild", OPERATE, unrestricted_only, status=204)
def rebuild_view(call: Call, name: PathName) -> None:
    """Marks a view (your own projection) for a rebuild.

    The next process that updates the view empties its tables, and reads the event log again from the start.
    """
    call.app.view(name).rebuild()


@routes("DELETE /views/{name}", OPERATE, unrestricted_only, status=204)
def remove_view(call: Call, name: PathName, force: bool = False) -> None:
    """Forgets the log position of a view (your own projection) that no application uses any more.

    The view's tables are kept.
    """
    call.app.view(name).remove(force=force)


def _sorted_page(
    call: CallContext, found: Sequence[Any], after: str | None, limit: int, field: str = "name"
) -> Response:
    name_of = attrgetter(field)
    entries = ((name_of(each), each) for each in sorted(found, key=name_of) if name_of(each) > (after or ""))
    return page_response(call.request, entries, limit)
