"""The user code of generated sagas. It dawdles, fails and hangs, and notes all that it is given and gives."""

from contextlib import contextmanager

from greenlet import GreenletExit

from orchestrator import (
    BudgetExceeded,
    LeaseLost,
    Permanent,
    Question,
    Refused,
    RetryAfter,
    RunFailed,
    StoreError,
)
from orchestrator.worker.context.control_flow_exceptions import StoredDataMismatch, Suspended
from tests.simulator.actors import context_calls

OUTCOMES = (
    (Suspended, "suspended"),
    (RetryAfter, "retry after"),
    (Permanent, "permanent"),
    (StoredDataMismatch, "mismatch"),
    (BudgetExceeded, "over budget"),
    # A wait's outcome is stored, so another attempt would meet it again.
    (context_calls.WaitFailed, "failed wait"),
    (ConnectionError | TimeoutError | RunFailed | StoreError | LeaseLost | Refused, "error"),
)


def fate_of(world, action):
    """How this execution goes wrong, if it does. None does once the faults have stopped."""
    if world.faults.are_on:
        for fate, share in action["failures"].items():
            if world.chance(share):
                return fate
    return None


def duration_of(world, action, fate):
    """A slow one outlasts timeouts and grace periods, and mostly a lease too."""
    if fate == "slow":
        return world.random.choice((0.4, 1.2))
    return action["takes"] if world.faults.are_on else 0.005


def result_of(step, fence):
    return step["name"] if step["same_result"] else f"{step['name']} by {fence}"


def told_to_hook(subject):
    if isinstance(subject, Question):
        return {"question": subject.id, "about": subject.subject}
    return {"status": str(subject.status), "told": subject.error.message if subject.error else ""}


class Steps:
    def __init__(self, world, saga):
        self._world, self._version = world, saga["version"]
        self._answers = {}

    def forward(self, step):
        def forward(ctx):
            with self._executing(ctx, asks_attempt=step["asks_attempt"]) as execution:
                execution.item = ctx.item
                execution.inputs = {name: ctx.result(name) for name in step["after"]}
                self._perform(ctx, execution, step, step["acts"])
                execution.value = result_of(step, ctx.fence)
            return execution.value

        return forward

    def undo(self, action):
        def undo(ctx, result):
            with self._executing(ctx) as execution:
                execution.item, execution.subject, execution.forward_key = ctx.item, result, ctx.forward_key
                execution.checkpoints = dict(ctx.checkpoints)
                self._perform(ctx, execution, action, action["acts"])

        return undo

    def hook(self, action):
        def hook(ctx, subject):
            with self._executing(ctx) as execution:
                vars(execution).update(told_to_hook(subject))
                self._perform(ctx, execution, action, action["acts"])

        return hook

    def fallback(self, step):
        def fallback(ctx, error):
            with self._executing(ctx) as execution:
                self._perform(ctx, execution, rarely_failing(step), ())
                execution.value = f"stand-in by {ctx.fence}"
            return execution.value

        return fallback

    def preparation(self, step):
        """One task calls all of these. The first to be called decides for the rest."""
        parts = {
            "when": lambda ctx: self._prepared(ctx, step).value is not False,
            "each": lambda ctx: self._prepared(ctx, step).items,
            "key": lambda ctx: self._route(ctx, step),
            "affinity": lambda ctx: self._route(ctx, step),
        }
        return {name: part for name, part in parts.items() if step[name]}

    def _route(self, ctx, step):
        self._prepared(ctx, step)
        return self._world.random.choice("aab")

    def _prepared(self, ctx, step):
        world, claim = self._world, (ctx.run_id, ctx.fence)
        if claim not in self._answers:
            with self._executing(ctx) as execution:
                self._perform(ctx, execution, rarely_failing(step), ())
                count = world.random.choice((0, 1, 2, 2, 3))
                execution.items = [f"item {number} by {ctx.fence}" for number in range(count)]
                execution.value = (
                    False if step["when"] and world.chance(0.4) else count if step["each"] else True
                )
            self._answers[claim] = execution
        return self._answers[claim]

    @contextmanager
    def _executing(self, ctx, asks_attempt=True):
        """A step that asks for its attempt may differ from earlier attempts, so not all of them do."""
        execution = self._world.execution(
            run=ctx.run_id,
            step=ctx.step,
            role=ctx.role,
            fence=ctx.fence,
            attempt=ctx.attempt if asks_attempt else None,
            key=ctx.idempotency_key,
            worker=ctx.worker,
            version=self._version,
        )
        try:
            yield execution
            execution.outcome = "returned"
        except GreenletExit:
            raise
        except BaseException as error:
            named = (name for kind, name in OUTCOMES if isinstance(error, kind))
            execution.outcome = next(named, f"unforeseen {error!r}")
            execution.error = type(error).__name__
            raise error.__cause__ if isinstance(error, context_calls.WaitFailed) else error from None
        finally:
            execution.was_asked_to_stop = ctx.cancelled
            execution.ended, execution.ended_at = self._world.disk.position, self._world.scheduler.now

    def _perform(self, ctx, execution, action, its_acts):
        world, linger = self._world, self._world.faults.linger
        fate = fate_of(world, action)
        # It may fail before, between or after its acts, and be slow at any of those places too.
        turn = world.random.randint(0, len(its_acts))
        for number in range(len(its_acts) + 1):
            linger("in a step", duration_of(world, action, fate) if number == turn else 0.001)
            if number == turn:
                meet(world, fate, ctx)
            if number < len(its_acts):
                context_calls.perform(world, ctx, execution, its_acts[number])


def meet(world, fate, ctx):
    if fate == "error" or (ctx.cancelled and world.chance(0.3)):
        raise ConnectionError("The service did not answer.")
    if fate == "permanent":
        raise Permanent("The service said no.")
    if fate == "retry after":
        pick = world.random.choice
        raise RetryAfter(pick((0, 0.1, 0.4)), pick(("task", "key", "key", "queue")))


def rarely_failing(step):
    return {"takes": 0.005, "failures": {fate: share / 3 for fate, share in step["failures"].items()}}
