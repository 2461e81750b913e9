"""The tools for runs and tasks. Their docstrings are what a model reads."""

from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any, Literal

from anyio import to_thread
from mcp.server.mcpserver import Context
from pydantic import Field

from orchestrator.app.claim import ClaimActions
from orchestrator.app.run import Run
from orchestrator.app.service import ByName, Items
from orchestrator.limits import MAX_WAIT_S
from orchestrator.mcp.access import Identity, of_request
from orchestrator.mcp.arguments import Value
from orchestrator.mcp.replies import MAX_CHARS, part
from orchestrator.queries.run_status import step_named
from orchestrator.worker.settings import for_agent

Offset = Annotated[int, Field(ge=0, description="The next_offset of the part before.")]

# A model thinks for longer than a program.
_LEASE_S = 300


class RunTools:
    def __init__(self, identity: Identity) -> None:
        self._identity = identity

    def list_sagas(self, ctx: Context, saga: str | None = None) -> dict[str, Any]:
        """The sagas that start_run can start. With `saga`: its steps and its input's JSON Schema."""
        access = self._identity.access(ctx)
        if saga is None:
            return {"sagas": access.sagas()}
        access.check_saga(saga, start=False)
        program = access.app._runtime.registry.find(saga)
        steps = [
            {"name": each.name, "after": each.after, "queue": each.do.queue, "for_agents": each.remote}
            for each in program.graph.plan.steps
        ]
        return {"saga": saga, "input_schema": program.input.json_schema(by_alias=True), "steps": steps}

    def start_run(
        self,
        ctx: Context,
        saga: str,
        input: Value = None,
        id: str | None = None,
        labels: ByName[str] | None = None,
    ) -> dict[str, Any]:
        """Start a run of a saga. Give an `id` to make this safe to repeat."""
        return _standing(self._identity.access(ctx).start(saga, input=input, id=id, labels=labels))

    def enqueue_task(
        self, ctx: Context, name: str, input: Value = None, queue: str = "default", id: str | None = None
    ) -> dict[str, Any]:
        """Put up a lone task for any agent to claim. Give an `id` to make this safe to repeat."""
        return _standing(self._identity.access(ctx).enqueue(name, queue, input=input, id=id))

    def signal_run(
        self, ctx: Context, run_id: str, name: str, payload: Value = None, id: str | None = None
    ) -> dict[str, Any]:
        """Send a run a signal, which is kept until a step waits for it. An `id` makes it safe to repeat."""
        (run := self._identity.access(ctx).run(run_id, change=True)).signal(name, payload, id=id)
        return _standing(run)

    async def claim_task(
        self,
        ctx: Context,
        queue: str = "default",
        worker: Annotated[str | None, Field(description="Your name in the swarm.")] = None,
        lease: Annotated[float, Field(gt=0, description="Seconds.")] = _LEASE_S,
        wait: Annotated[float, Field(ge=0, le=MAX_WAIT_S, description="Seconds to wait for a task.")] = 0,
        tags: Items[str] | None = None,
    ) -> dict[str, Any]:
        """Take the next task of a queue. It is yours for `lease` seconds, and then goes to another agent.

        `results` are those of the steps before it. If `compensation` is true, undo what gave `result`.
        A field that `cut` names is only the start of its JSON: read_task has the rest.
        """
        agent = for_agent(self._identity.worker(ctx, worker), queue, lease, tags or ())
        task = await self._identity.service.desk.claim(
            self._identity.access(ctx), agent, wait, self._identity.readmit(ctx)
        )
        if task is None:
            return {
                "claimed": False,
                "note": f"Queue {queue!r} has no task for you now. Ask again, with wait.",
            }
        names = (each.name for each in fields(task))
        given = {
            name: getattr(task, name) for name in names if name not in ("id", "cancelled", "traceparent")
        }
        return {"claimed": True, "claim_id": task.id, **given}

    async def heartbeat_task(self, ctx: Context, claim_id: str) -> dict[str, Any]:
        """Renew your lease. If `cancelled` is true, the run is being undone: stop, and call fail_task."""
        return {"cancelled": (await self._identity.report(ctx, claim_id, ClaimActions.heartbeat)).cancelled}

    async def complete_task(
        self, ctx: Context, claim_id: str, result: Value = None, expect: ByName[int] | None = None
    ) -> dict[str, Any]:
        """Finish a task with its result. `expect` has, by key, the versions of the facts that it rests on."""
        self._identity.access(ctx).check_expect(expect)
        if of_request(ctx) is not None:
            return await self._end(ctx, claim_id, lambda held: held._complete_parsed(result, expect))
        return await self._end(ctx, claim_id, lambda held: held.complete(result, expect=expect))

    async def fail_task(
        self, ctx: Context, claim_id: str, message: str, permanent: bool = False
    ) -> dict[str, Any]:
        """Say that your attempt failed. It is tried again, unless `permanent` says that is no use."""
        return await self._end(ctx, claim_id, lambda held: held.fail(message, permanent))

    async def release_task(self, ctx: Context, claim_id: str) -> dict[str, Any]:
        """Hand back a task that you have not begun, for another agent to take."""
        await self._identity.report(ctx, claim_id, ClaimActions.release)
        return {"released": True}

    def read_brief(
        self, ctx: Context, run_id: str, max_chars: Annotated[int, Field(ge=1)] = 2000
    ) -> dict[str, Any]:
        """How a run stands, with failures and open work first."""
        run = self._identity.access(ctx).run(run_id)
        return _standing(run) | {"brief": run.brief(min(max_chars, MAX_CHARS * 3 // 4))}

    def read_value(
        self,
        ctx: Context,
        run_id: str,
        what: Literal["input", "result"],
        step: Annotated[str | None, Field(description="For a result. Default: the last step.")] = None,
        offset: Offset = 0,
    ) -> dict[str, Any]:
        """A run's input, or a step's result. A large one comes as parts of its JSON text."""
        app = self._identity.app(ctx)
        status = self._identity.access(ctx).run(run_id).status()
        if what == "input":
            return part(status.input, offset)
        _, found = step_named(status, step)
        return {"step_status": found.status, **part(app.artifact(found.result), offset)}

    def read_task(
        self,
        ctx: Context,
        claim_id: str,
        field: Literal["input", "item", "labels", "result", "results"],
        offset: Offset = 0,
    ) -> dict[str, Any]:
        """A field of your task that claim_task had to cut, as parts of its JSON text."""
        app = self._identity.app(ctx)
        state, task = self._identity.service.held(self._identity.access(ctx), claim_id)._task()
        values: dict[str, Callable[[], Any]] = {
            "input": lambda: state.input,
            "item": lambda: state.item_of(task),
            "labels": lambda: state.labels,
            "result": lambda: app.artifact(task.subject),
            "results": lambda: {name: app.artifact(state.steps[name].result()) for name in task.node.after},
        }
        return part(values[field](), offset)

    async def _end(
        self, ctx: Context, claim_id: str, action: Callable[[ClaimActions], None]
    ) -> dict[str, Any]:
        held = await self._identity.report(ctx, claim_id, action)
        return await to_thread.run_sync(_standing, Run(held._runtime, held.run_id))


def _standing(run: Run) -> dict[str, Any]:
    return {"run_id": run.id, "status": run._standing()[0]}
