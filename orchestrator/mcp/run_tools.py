"""This module has the MCP tools that start runs, act on them, and work on their tasks."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial
from typing import Annotated, Any, Literal

from anyio import to_thread
from mcp.server.mcpserver import Context
from pydantic import Field, StrictFloat, StrictInt
from pydantic_core import to_json

from orchestrator.app import internal_api, question_reports, server_operations
from orchestrator.app.authorization import QuestionCriteria
from orchestrator.app.claim import ClaimReporter
from orchestrator.app.claim_fields import FieldName
from orchestrator.app.fail_fast_collections import FailFastDict, FailFastList
from orchestrator.app.server_resources import Service
from orchestrator.app.stream_updates import UpdateReader
from orchestrator.errors import InvalidInput
from orchestrator.limits import MAX_WAIT_S, storable
from orchestrator.mcp.authorization import CallerResolver, ToolPermission, http_call_of
from orchestrator.mcp.replies import MAX_REPLY_CHARS, value_part
from orchestrator.mcp.strict_arguments import JsonValue, Offset
from orchestrator.queries.run_status import step_named
from orchestrator.saga.debounce import Debounce

# This is longer than the usual lease, because a model takes longer than a program does.
_LEASE_S = 300
# This much of a reply is for its chunks or questions, and the rest for its other fields.
_LIST_CHARS = MAX_REPLY_CHARS * 3 // 4
_MAX_QUESTIONS = 20

Budget = Annotated[
    FailFastDict[StrictInt | StrictFloat] | None,
    Field(description='The most that the run and its descendants may spend, such as {"tokens": 1000}.'),
]


class RunTools:
    """Each public method here is an MCP tool for runs or tasks.

    A language model reads each method's docstring as the tool's description.
    """

    def __init__(self, service: Service, callers: CallerResolver) -> None:
        self._service = service
        self._callers = callers

    @ToolPermission(allows_restricted=True)
    def list_sagas(self, ctx: Context, saga: str | None = None) -> dict[str, Any]:
        """Lists the sagas that start_run can start. With `saga`, returns its steps and its input's schema."""
        access = self._callers.access(ctx)
        if saga is None:
            return {"sagas": access.sagas()}
        access.check_saga(saga, start=False)
        plan, input_schema = server_operations.describe_saga(access.app, saga)
        steps = [
            {"name": each.name, "after": each.after, "queue": each.do.queue, "for_agents": each.remote}
            for each in plan.steps
        ]
        # A workflow's one entry stands for its function, whose calls are known only once it runs.
        return {"saga": saga, "input_schema": input_schema, "steps": [] if plan.workflow else steps}

    @ToolPermission(allows_restricted=True)
    def start_run(
        self,
        ctx: Context,
        saga: str,
        input: JsonValue = None,
        id: str | None = None,
        labels: FailFastDict[str | int | float] | None = None,
        budget: Budget = None,
        debounce_key: Annotated[
            str | None, Field(description="Starts with this key give one run, which gets the last input.")
        ] = None,
        debounce_period: Annotated[
            float | None, Field(description="That run begins after this many seconds without a start.")
        ] = None,
        debounce_max_wait: Annotated[
            float | None, Field(description="That run begins at most this many seconds after the first.")
        ] = None,
    ) -> dict[str, Any]:
        """Starts a run of a saga. Pass an `id` to make this safe to repeat."""
        debounce = None
        if debounce_key is not None and debounce_period is not None:
            debounce = Debounce(debounce_key, debounce_period, debounce_max_wait)
        elif (debounce_key, debounce_period, debounce_max_wait) != (None, None, None):
            raise InvalidInput("A debounce needs both debounce_key and debounce_period.")
        run = self._callers.access(ctx).start(
            saga, input=input, id=id, labels=labels, debounce=debounce, budget=budget
        )
        return self._run_reply(run.id)

    @ToolPermission(allows_restricted=True)
    def enqueue_task(
        self,
        ctx: Context,
        name: str,
        input: JsonValue = None,
        queue: str = "default",
        id: str | None = None,
        budget: Budget = None,
    ) -> dict[str, Any]:
        """Creates a standalone task for any agent to claim. Pass an `id` to make this safe to repeat."""
        run = self._callers.access(ctx).enqueue(name, queue, input=input, id=id, budget=budget)
        return self._run_reply(run.id)

    @ToolPermission(allows_restricted=True, scopes=("signal", "operate"))
    def signal_run(
        self,
        ctx: Context,
        run_id: str,
        name: str,
        payload: JsonValue = None,
        id: str | None = None,
        expected_version: Annotated[
            int | None, Field(description="Send only if the run still has this version.")
        ] = None,
        despite_progress: Annotated[
            bool, Field(description="Accept an older version if only the run's tasks have progressed.")
        ] = False,
    ) -> dict[str, Any]:
        """Sends a signal to a run, which keeps it until a step waits for it.

        Pass an `id` to make this safe to repeat.
        """
        run = self._callers.access(ctx).run(run_id, change=True)
        run.signal(name, payload, id=id, expected_version=expected_version, despite_progress=despite_progress)
        return self._run_reply(run.id)

    @ToolPermission(allows_restricted=True)
    async def claim_task(
        self,
        ctx: Context,
        queue: str = "default",
        worker: Annotated[str | None, Field(description="Your name as a worker.")] = None,
        lease: Annotated[float, Field(gt=0, description="The length of your lease, in seconds.")] = _LEASE_S,
        wait: Annotated[float, Field(ge=0, le=MAX_WAIT_S, description="Seconds to wait for a task.")] = 0,
        tags: FailFastList[str] | None = None,
    ) -> dict[str, Any]:
        """Claims the next task of a queue. It is yours for `lease` seconds, and then goes to another agent.

        In the reply, `results` has the results of the steps before this one. If `compensation` is true, undo
        the work that produced `result`. `checkpoints` and `answers` have what earlier claims of the task have
        saved and asked: go on from those. `earlier_results` has the results of the runs that this one comes
        after. `cut` lists any fields that were truncated, and read_task returns those in full.
        """
        http_call = http_call_of(ctx)
        task = await self._service.claim_task(
            self._callers.access(ctx),
            http_call.reauthorize if http_call else None,
            worker=self._callers.worker_name(ctx, worker),
            queue=queue,
            lease_s=lease,
            tags=tags or (),
            wait_s=wait,
        )
        if task is None:
            return {
                "claimed": False,
                "note": f"Queue {queue!r} has no task for you now. Ask again, with wait.",
            }
        names = (each.name for each in fields(task))
        details = {
            name: getattr(task, name) for name in names if name not in ("id", "cancelled", "traceparent")
        }
        return {"claimed": True, "claim_id": task.id, **details}

    @ToolPermission(allows_restricted=True)
    async def heartbeat_task(self, ctx: Context, claim_id: str) -> dict[str, Any]:
        """Renews your lease. If `cancelled` is true, the run is being undone: stop, and call fail_task."""
        return {"cancelled": (await self._report(ctx, claim_id, ClaimReporter.heartbeat)).cancelled}

    @ToolPermission(allows_restricted=True)
    async def complete_task(
        self, ctx: Context, claim_id: str, result: JsonValue = None, expect: FailFastDict[int] | None = None
    ) -> dict[str, Any]:
        """Completes a task with its result.

        `expect` maps each fact (shared value) that you relied on to the version that you read.
        """
        self._callers.access(ctx).check_expect(expect)
        if http_call_of(ctx) is not None:
            return await self._end_attempt(ctx, claim_id, lambda claim: claim.complete_parsed(result, expect))
        return await self._end_attempt(ctx, claim_id, lambda claim: claim.complete(result, expect=expect))

    @ToolPermission(allows_restricted=True)
    async def fail_task(
        self, ctx: Context, claim_id: str, message: str, permanent: bool = False
    ) -> dict[str, Any]:
        """Reports that your attempt has failed. The task is retried, unless `permanent` is true."""
        return await self._end_attempt(ctx, claim_id, lambda claim: claim.fail(message, permanent))

    @ToolPermission(allows_restricted=True)
    async def release_task(self, ctx: Context, claim_id: str) -> dict[str, Any]:
        """Gives back a task that you have not started, so that another agent can claim it."""
        await self._report(ctx, claim_id, ClaimReporter.release)
        return {"released": True}

    @ToolPermission(allows_restricted=True)
    def read_brief(
        self, ctx: Context, run_id: str, max_chars: Annotated[int, Field(ge=1)] = 2000
    ) -> dict[str, Any]:
        """Returns a short summary of a run, with failures and open work first, and what it has spent."""
        run = self._callers.access(ctx).run(run_id)
        status, brief = run.status(), run.brief(min(max_chars, MAX_REPLY_CHARS * 3 // 4))
        amounts = {"spent": status.spent, "budget": status.budget} if status.spent or status.budget else {}
        return {"run_id": run.id, "status": status.status, **amounts, "brief": brief}

    @ToolPermission(allows_restricted=True)
    def read_value(
        self,
        ctx: Context,
        run_id: str,
        what: Literal["input", "result"],
        step: Annotated[
            str | None, Field(description="The step whose result to read. The default is the last.")
        ] = None,
        offset: Offset = 0,
    ) -> dict[str, Any]:
        """Returns a run's input or a step's result. A large value comes in parts of its JSON text."""
        app = self._callers.access(ctx).app
        status = self._callers.access(ctx).run(run_id).status()
        if what == "input":
            return value_part(status.input, offset)
        _, found = step_named(status, step)
        return {"step_status": found.status, **value_part(app.artifact(found.result), offset)}

    @ToolPermission(allows_restricted=True)
    async def read_published(
        self,
        ctx: Context,
        run_id: str,
        name: Annotated[
            str | None, Field(description="The value to read. Without it, lists the names.")
        ] = None,
        wait: Annotated[float, Field(ge=0, le=MAX_WAIT_S, description="Seconds to wait for it.")] = 0,
        offset: Offset = 0,
    ) -> dict[str, Any]:
        """Returns a value that a run has published. A large value comes in parts of its JSON text."""
        access = self._callers.access(ctx)
        await to_thread.run_sync(access.run, run_id)
        if name is None:
            return {
                "names": list(await to_thread.run_sync(internal_api.published_values, access.app, run_id))
            }
        lookup = await self._callers.long_poll(ctx, self._service.wait_for_published, run_id, name, wait)
        if lookup.found:
            return {"published": True, **value_part(lookup.found[0], offset)}
        return {
            "published": False,
            "note": "Ask again, with wait." if lookup.is_open else "The run has ended.",
        }

    @ToolPermission(allows_restricted=True)
    async def read_stream(
        self,
        ctx: Context,
        run_id: str,
        name: str = "output",
        after: Annotated[str | None, Field(description="The `cursor` of your previous call.")] = None,
        wait: Annotated[float, Field(ge=0, le=MAX_WAIT_S, description="Seconds to wait for more.")] = 0,
        offset: Offset = 0,
    ) -> dict[str, Any]:
        """Returns the next chunks of a run's output stream. Call it again with `after` until `ended` is true.

        First drop the last `retracted` chunks that you have read, since their attempt failed. A very large
        chunk comes in parts of its JSON text: keep `after` as it was until you have them all.
        """
        access = self._callers.access(ctx)
        await to_thread.run_sync(access.run, run_id)
        reader = UpdateReader(access.app, run_id, name, after, _LIST_CHARS)
        update = await reader.aread(0)
        if update.is_empty and wait:
            until_closed = self._service.log_watcher.until_closed
            later = await self._callers.long_poll(ctx, lambda: until_closed(partial(reader.aread, wait)))
            update = later or update
        reply = {"retracted": update.retracted, "cursor": update.cursor, "ended": update.ended}
        if len(update.chunks) == 1 and len(to_json(update.chunks[0]).decode()) > _LIST_CHARS:
            return reply | value_part(update.chunks[0], offset)
        return reply | {"chunks": update.chunks}

    @ToolPermission(allows_restricted=True, scopes=("read", "work"))
    def list_questions(
        self,
        ctx: Context,
        run_id: Annotated[
            str | None, Field(description="Only those of this run and its descendants.")
        ] = None,
        saga: str | None = None,
        approver: Annotated[str | None, Field(description="Only those that this person may answer.")] = None,
        after: Annotated[str | None, Field(description="The `next_after` of the previous page.")] = None,
    ) -> dict[str, Any]:
        """Lists the open questions that runs have asked people, oldest first. Only people answer them.

        read_question has the rest of a question, such as what it is about.
        """
        access, criteria = self._callers.access(ctx), QuestionCriteria(saga, run_id, None, approver)
        if run_id is None:
            # As over HTTP, an agent may look up a run that it knows of, but needs more to search all runs.
            access.caller.require_scope(["read"])
        found, listed, size = access.questions(criteria, after, _MAX_QUESTIONS + 1), list[dict[str, str]](), 0
        for each in found[:_MAX_QUESTIONS]:
            entry = {
                "id": each.id,
                "run_id": each.run_id,
                "question": storable(each.question, _LIST_CHARS // 20),
            }
            if (size := size + len(to_json(entry))) > _LIST_CHARS and listed:
                break
            listed.append(entry)
        next_after = listed[-1]["id"] if len(listed) < len(found) else None
        return {"questions": listed, "total": access.count_questions(criteria), "next_after": next_after}

    @ToolPermission(allows_restricted=True, scopes=("read", "work"))
    def read_question(self, ctx: Context, question_id: str, offset: Offset = 0) -> dict[str, Any]:
        """Returns a question with its subject, state and any answer. A large one comes in parts."""
        access = self._callers.access(ctx)
        access.check_question(question_id)
        return value_part(question_reports.current_report(access.app, question_id), offset)

    @ToolPermission(allows_restricted=True)
    def read_task(
        self,
        ctx: Context,
        claim_id: str,
        field: FieldName,
        offset: Offset = 0,
    ) -> dict[str, Any]:
        """Returns a field of your task that claim_task truncated. It comes in parts of its JSON text."""
        claim = self._service.find_claim(self._callers.access(ctx), claim_id)
        return value_part(claim.read_field(field), offset)

    async def _report(
        self, ctx: Context, claim_id: str, action: Callable[[ClaimReporter], None]
    ) -> ClaimReporter:
        return await self._service.report(self._callers.access(ctx), claim_id, action)

    async def _end_attempt(
        self, ctx: Context, claim_id: str, action: Callable[[ClaimReporter], None]
    ) -> dict[str, Any]:
        claim = await self._report(ctx, claim_id, action)
        return await to_thread.run_sync(self._run_reply, claim.run_id)

    def _run_reply(self, run_id: str) -> dict[str, Any]:
        return {"run_id": run_id, "status": server_operations.run_status_name(self._service.app, run_id)}
