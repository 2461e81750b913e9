"""An agent's work: claim a task, renew the claim, and report."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starlette.responses import Response

from orchestrator.app.claim import ClaimActions
from orchestrator.app.claim_waiters import Task
from orchestrator.app.service import ByName, Items
from orchestrator.http.parameters import Body, Duration, Name, seconds, waiting
from orchestrator.http.requests import while_connected
from orchestrator.http.responses import answer
from orchestrator.http.routing import WORK, Call, CallContext, Routes
from orchestrator.worker.settings import for_agent

routes = Routes("claims")


class Ask(Body):
    """`worker` is by default the token's name. A name that is not the token's is recorded as `TOKEN/name`."""

    queue: str = "default"
    worker: str | None = None
    lease: Duration = 30
    wait: Duration = 0
    tags: Items[str] = []


class Complete(Body):
    """`expect` has the versions of the facts that the result rests on."""

    result: Any = None
    expect: ByName[int] | None = None


class Fail(Body):
    message: str
    permanent: bool = False


@dataclass(frozen=True, slots=True)
class Receipt:
    """After a heartbeat, `cancelled` says that the run is being undone: stop soon, and report."""

    run_id: str
    step: str
    cancelled: bool


@routes("POST /claims", WORK, Task, also={204: {"description": "There is nothing to do"}})
async def claim(call: Call, body: Ask) -> Response:
    """The queue's best ready lone task or remote step. With `wait`, it answers as soon as there is one."""
    worker, wait_s = call.caller.worker(body.worker), waiting(body.wait)
    agent = for_agent(worker, body.queue, seconds(body.lease, "lease"), body.tags)
    taking = call.service.desk.claim(call.access, agent, wait_s, call.readmit)
    task = await while_connected(call.request.receive, taking)
    return Response(status_code=204) if task is None else answer(task)


@routes("POST /claims/{id}/heartbeat", WORK, Receipt)
async def heartbeat(call: Call, id: Name) -> Response:
    """Renew the lease from now. 409 once the claim is lost."""
    return await _act(call, id, ClaimActions.heartbeat)


@routes("POST /claims/{id}/complete", WORK, Receipt)
async def complete(call: Call, id: Name, body: Complete) -> Response:
    """Safe to repeat. 409 `lease_lost` if the claim is lost; after 409 `conflict` it is still held."""
    call.access.check_expect(body.expect)
    return await _act(call, id, lambda held: held._complete_parsed(body.result, body.expect))


@routes("POST /claims/{id}/fail", WORK, Receipt)
async def fail(call: Call, id: Name, body: Fail) -> Response:
    """It is tried again as its policy says, unless the failure is `permanent`."""
    return await _act(call, id, lambda held: held.fail(body.message, body.permanent))


@routes("POST /claims/{id}/release", WORK, Receipt)
async def release(call: Call, id: Name) -> Response:
    """Hand the task back unstarted. That uses no attempt."""
    return await _act(call, id, ClaimActions.release)


async def _act(call: CallContext, claim_id: str, action: Callable[[ClaimActions], None]) -> Response:
    held = await call.service.report(call.access, claim_id, action)
    return answer(Receipt(held.run_id, held.step, held.cancelled))
