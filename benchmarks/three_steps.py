"""The saga that is measured."""

from orchestrator import Context, Saga

three_steps = Saga("three_steps", input=int)


@three_steps.step
def first(ctx: Context[int]) -> int:
    return ctx.input + 1


@three_steps.step
def second(ctx: Context[int]) -> int:
    return ctx.result(first) + 1


@three_steps.step
def third(ctx: Context[int]) -> int:
    return ctx.result(second) + 1
