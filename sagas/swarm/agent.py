"""A researcher: an agent that looks into one topic, and saves notes that are deleted if the report fails."""

from pydantic_ai import Agent

from orchestrator import Context, step, workflow
from orchestrator.integrations.pydantic_ai import SagaDurability, tool

from . import files
from .models import model


@step
def save_note(ctx: Context, text: str) -> str:
    """Saves one finding for the report's records."""
    files.write(f"notes/{ctx.idempotency_key}", text)
    return "saved"


@save_note.compensate
def discard_note(ctx: Context, result: str | None) -> None:
    files.discard(f"notes/{ctx.forward_key}")


researcher = Agent(
    model(custom_output_text="It is within reach, with some care."),
    name="researcher",
    instructions="You are a researcher. Save your main finding as a note, then sum it up in a paragraph.",
    tools=[tool(save_note)],
    capabilities=[SagaDurability()],
)


@workflow(queue="research")
async def research(ctx: Context, topic: str) -> str:
    return f"## {topic}\n\n{(await researcher.run(topic)).output}"
