"""An agent: it asks the model turn by turn until that is done with its topic, and files a draft."""

from functools import partial

from orchestrator import Permanent, Saga

from .desk import Job

MAX_TURNS = 10

research = Saga("research", input=str)


@research.step(queue="model")
def investigate(ctx: Job) -> list[str]:
    """After a 429 or a crash the loop starts again, and the turns that are stored cost no call."""
    notes: list[str] = []
    for turn in range(1, MAX_TURNS + 1):
        note = ctx.checkpoint(f"turn {turn}", partial(ctx.deps.model.ask, "agent", ctx.input, *notes))
        if note == "DONE":
            return notes
        notes.append(note)
    raise Permanent(f"the model was not done after {MAX_TURNS} turns")


@research.step
def draft(ctx: Job) -> str:
    text = "\n".join([f"## {ctx.input}", "", *ctx.result(investigate)])
    ctx.deps.write(f"drafts/{ctx.idempotency_key}", text)
    return text


@draft.compensate
def discard(ctx: Job, text: str | None) -> None:
    ctx.deps.discard(f"drafts/{ctx.forward_key}")
