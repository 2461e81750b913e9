"""The manager: it splits a goal among researchers, and has reviewers and then a person pass their report."""

import asyncio
from datetime import timedelta
from pathlib import Path
from typing import Literal

from pydantic import BaseModel
from pydantic_ai import Agent

from orchestrator import Context, Permanent, step, workflow
from orchestrator.integrations.pydantic_ai import SagaDurability

from . import files
from .agent import research
from .models import model

REVIEWERS = ["facts", "risk", "style"]


class Plan(BaseModel):
    topics: list[str]


class Opinion(BaseModel):
    choice: Literal["accept", "reject"]
    reason: str


planner = Agent(
    model(custom_output_args={"topics": ["Costs", "Risks", "Timing"]}),
    name="planner",
    instructions="You are a planner. Split the goal into three topics to research.",
    output_type=Plan,
    capabilities=[SagaDurability()],
)
reviewer = Agent(
    model(custom_output_args={"choice": "accept", "reason": "It is sound."}),
    name="reviewer",
    instructions="You are a reviewer. Accept or reject the report, judging only the aspect that is named.",
    output_type=Opinion,
    capabilities=[SagaDurability()],
)


@step(pivot=True)
def publish(ctx: Context, text: str) -> Path:
    return files.write(f"reports/{ctx.idempotency_key}", text)


@workflow
async def report(ctx: Context, goal: str) -> Path:
    topics = (await planner.run(goal)).output.topics
    sections = await ctx.agather([await ctx.aspawn(research, f"{goal}: {topic}") for topic in topics])
    text = "\n\n".join([f"# {goal}", *sections])
    ctx.stream().write(text)

    if not await _is_accepted(ctx, text):
        raise Permanent("the reviewers did not accept the report")
    answer = await ctx.aask("Publish this report?", subject=text, timeout=timedelta(days=3))
    if not answer.value:
        raise Permanent(f"{answer.by} refused the report: {answer.reason}")
    return await publish.acall(ctx, text)


async def _is_accepted(ctx: Context, text: str) -> bool:
    results = await asyncio.gather(*(reviewer.run(f"Aspect: {name}\n\n{text}") for name in REVIEWERS))
    vote = await ctx.decisions.avote(
        ctx.run_id, voters=REVIEWERS, choices=["accept", "reject"], timeout=600, default="reject"
    )
    for name, result in zip(REVIEWERS, results, strict=True):
        await vote.acast(name, result.output.choice, reason=result.output.reason)
    return bool((await ctx.adecision(vote)).choice == "accept")
