"""The manager: it splits a goal among agents, and has reviewers and then a person pass their report."""

from datetime import timedelta
from pathlib import Path

from pydantic import BaseModel

from orchestrator import Permanent, Saga

from .agent import research
from .desk import Job

REVIEWERS = ["facts reviewer", "risk reviewer", "style reviewer"]


class Approval(BaseModel):
    approved: bool
    reason: str = ""


report = Saga("report", input=str)


@report.step(queue="model")
def split(ctx: Job) -> list[str]:
    return ctx.deps.model.ask("manager", ctx.input).splitlines()


@report.step
def delegate(ctx: Job) -> str:
    agents = [ctx.spawn(f"agent {n}", research, topic) for n, topic in enumerate(ctx.result(split), 1)]
    return "\n\n".join([f"# {ctx.input}", *ctx.gather(agents)])


@report.step(each=lambda ctx: REVIEWERS, queue="model", on_failure="skip")
def review(ctx: Job) -> None:
    """Whichever reviewer is first opens the vote. One that keeps failing abstains."""
    vote = ctx.decisions.vote(
        ctx.run_id,
        voters=REVIEWERS,
        choices=["accept", "reject"],
        timeout=timedelta(minutes=10),
        default="reject",
    )
    opinion = ctx.checkpoint("opinion", lambda: ctx.deps.model.ask(ctx.item, ctx.result(delegate)))
    choice, _, reason = opinion.partition(": ")
    vote.cast(ctx.item, choice, reason=reason)


@report.step
def count_votes(ctx: Job) -> None:
    if ctx.decision(ctx.run_id).choice != "accept":
        raise Permanent("the reviewers did not accept the report")


@report.step
def approve(ctx: Job) -> None:
    answer = ctx.wait_for("approval", timeout=timedelta(days=3), type=Approval)
    if not answer.approved:
        raise Permanent(f"the report was refused: {answer.reason}")


@report.step(pivot=True)
def publish(ctx: Job) -> Path:
    return ctx.deps.write(f"reports/{ctx.idempotency_key}", ctx.result(delegate))
