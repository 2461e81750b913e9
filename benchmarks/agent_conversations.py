"""The agent that each engine makes durable, and the timing of its turns.

The model and the tool answer at once, in this process, so that only the framework and the engine take time.
"""

from collections.abc import Callable
from statistics import median
from time import perf_counter
from typing import Any

from pydantic_ai import Agent, ModelMessage, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import AgentInfo, FunctionModel

TURNS, PROMPT = 20, "Count."


async def add_one(value: int) -> int:
    return value + 1


async def _respond(messages: list[ModelMessage], info: AgentInfo) -> ModelResponse:
    """Gives each result of the tool back to it, and answers with the last one."""
    value = messages[-1].parts[0].content if len(messages) > 1 else 0
    return ModelResponse(
        [TextPart(str(value)) if value == TURNS else ToolCallPart("add_one", {"value": value})]
    )


def counting_agent(tool: Any = add_one, *capabilities: Any) -> Agent:
    return Agent(FunctionModel(_respond), name="counter", tools=[tool], capabilities=capabilities)


def added_ms(count: int, durable: Callable[[], str], plain: Callable[[], str]) -> float:
    """Each function holds one whole conversation. The run's start and end are spread over its turns."""
    return median(_seconds(durable) - _seconds(plain) for _ in range(count)) * 1000 / TURNS


def check_recorded(found: int, for_each_turn: int) -> None:
    """Of the calls that one conversation has stored. The last answer is one more."""
    if found < for_each_turn * TURNS + 1:
        raise SystemExit(f"Only {found} calls were recorded, so the work was not really done.")


def _seconds(converse: Callable[[], str]) -> float:
    began = perf_counter()
    if converse() != str(TURNS):
        raise SystemExit("The answer is wrong, so the work was not really done.")
    return perf_counter() - began
