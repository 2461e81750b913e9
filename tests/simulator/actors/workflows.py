"""Turns a scenario's descriptions into real workflows, called steps and an entity."""

import asyncio
from contextlib import contextmanager

from greenlet import GreenletExit

from orchestrator import Entity, Saga, step, workflow
from tests.simulator.actors.agent_work import finish
from tests.simulator.actors.function_bodies import FORESEEN, Pass
from tests.simulator.actors.sagas import action_options, breaker_of
from tests.simulator.actors.steps import OUTCOMES, duration_of, fate_of, meet, rarely_failing, told_to_hook

_OUTCOMES = (*OUTCOMES, (FORESEEN, "error"), (asyncio.CancelledError, "cancelled"))
# A workflow's input is its run's number, plus this for each time that it has continued as new.
TURN = 100


class Code:
    """`steps` has the called steps by name, and `sagas` the sagas by name and version."""

    def __init__(self, world):
        self._world, self.steps, self.sagas = world, {}, {}
        self.till = Entity("till", state=dict)
        for name, described in world.scenario["called"].items():
            self.steps[name] = self._declare(step, described, self._called(described))
        for described in world.scenario["sagas"]:
            saga = self._saga(described)
            for name, hook in described["hooks"].items():
                getattr(saga, name)(self._hook(hook), **action_options(hook))
            if described["kind"] != "handler":
                self.sagas[described["name"], 1] = saga

    def _saga(self, described):
        name, first = described["name"], described["steps"][0]
        options = {"timeout": described["timeout"], "grace": described["grace"], "steps": self.steps.values()}
        if described["kind"] == "workflow":
            return workflow(self._workflow(first, described["turns"]), name=name, **options)
        if described["kind"] == "handler":
            return self.till.handler(self._handler(first), name=name.partition(".")[2], **options)
        saga = Saga(name, **options)
        for each in described["steps"]:
            self._declare(saga.step, each, self._graph_step(each), after=each["after"])
        return saga

    def _declare(self, declare, described, function, **options):
        policy, undo = described["on_failure"], described["undo"]
        options["on_failure"] = self._fallback(described) if policy == "fallback" else policy
        options |= action_options(described) | {"name": described["name"], "pivot": described["pivot"]}
        declared = declare(function, breaker=breaker_of(described), **options)
        if undo is not None:
            compensation = self._undo(undo, takes_arguments=declare is step)
            declared.compensate(compensation, unfinished=undo["unfinished"], **action_options(undo))
        return declared

    def _called(self, described):
        async def called(ctx, operation, seen):
            return await self._run(ctx, described, arguments={"operation": operation, "seen": seen})

        def sync(ctx, operation, seen):
            return finish(called(ctx, operation, seen))

        return called if described["is_async"] else sync

    def _graph_step(self, described):
        async def graph_step(ctx):
            return await self._run(ctx, described)

        return graph_step if described["is_async"] else lambda ctx: finish(graph_step(ctx))

    def _workflow(self, described, turns):
        async def function(ctx, number):
            result = await self._run(ctx, described, is_workflow=True, input=number)
            if turns > 1 and number // TURN + 1 < turns:
                ctx.continue_as_new(number + TURN)
            return result

        return function if described["is_async"] else lambda ctx, number: finish(function(ctx, number))

    def _handler(self, described):
        async def handler(ctx, state, mark):
            found = list(state.get("calls", []))
            # It changes the state before anything can fail.
            state["calls"] = [*found, ctx.run_id]
            return await self._run(ctx, described, is_workflow=True, input=mark, state=found)

        return (
            handler if described["is_async"] else lambda ctx, state, mark: finish(handler(ctx, state, mark))
        )

    def _undo(self, described, *, takes_arguments):
        def undo(ctx, result, **known):
            finish(self._run(ctx, described, subject=result, forward_key=ctx.forward_key, **known))

        def with_arguments(ctx, result, operation, seen):
            undo(ctx, result, arguments={"operation": operation, "seen": seen})

        return with_arguments if takes_arguments else lambda ctx, result: undo(ctx, result)

    def _hook(self, described):
        return lambda ctx, subject: finish(self._run(ctx, described, **told_to_hook(subject)))

    def _fallback(self, described):
        stand_in = rarely_failing(described) | {"body": [], "is_async": False}
        return lambda ctx, error: finish(self._run(ctx, stand_in))

    async def _run(self, ctx, described, *, is_workflow=False, **known):
        """A step has its effect as it begins. It may fail, or be slow, before or after its body."""
        world, seen = self._world, {}
        with self._executing(ctx, known) as execution:
            fate, is_early = fate_of(world, described), world.chance(0.5)
            if is_early and not is_workflow:
                await self._work(ctx, described, fate)
            await Pass(world, self, ctx, execution, is_async=described["is_async"]).run(
                described["body"], seen
            )
            if not (is_early or is_workflow):
                await self._work(ctx, described, fate)
            name = f"{ctx.run_id} {ctx.step} by {ctx.fence}"
            execution.value = {"by": name, "seen": seen} if is_workflow else name
            execution.seen = seen
        return execution.value

    async def _work(self, ctx, described, fate):
        world = self._world
        seconds = duration_of(world, described, fate)
        if described["is_async"]:
            await asyncio.sleep(world.faults.strike_or_delay("in a step", seconds))
        else:
            world.faults.linger("in a step", seconds)
        meet(world, fate, ctx)

    @contextmanager
    def _executing(self, ctx, known):
        """A pass that stays alive through a wait goes on under another claim, which is `last_fence`."""
        world = self._world
        execution = world.execution(
            run=ctx.run_id,
            step=ctx.step,
            role=ctx.role,
            fence=ctx.fence,
            key=ctx.idempotency_key,
            worker=ctx.worker,
            began=world.disk.position,
            # Neither a compensation, a hook nor an entity's handler may, nor any step that those call.
            may_commit=ctx._state.claim.task.purpose == "forward" and not ctx.saga.startswith("till."),
            operations=[],
            ways=set(),
            **known,
        )
        try:
            yield execution
            execution.outcome = "returned"
        except GreenletExit:
            raise
        except BaseException as error:
            # A task group wraps what ends a pass, as it does any error.
            cause = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            named = (name for kind, name in _OUTCOMES if isinstance(cause, kind))
            execution.outcome, execution.error = next(named, f"unforeseen {error!r}"), type(error).__name__
            raise
        finally:
            execution.last_fence = ctx.fence
            execution.ended, execution.ended_at = world.disk.position, world.scheduler.now
