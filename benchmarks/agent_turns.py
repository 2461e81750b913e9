"""The time that durability adds to one turn of a Pydantic AI agent, beside DBOS with the same agent."""

from collections.abc import Callable

from benchmarks import races
from benchmarks.races import Entry, Race

CONVERSATIONS, TARGET = 10, 0.5


def measure(database: str, empty: Callable[[], str], rounds: int) -> list[bool]:
    races.heading(f"An agent's turns on {database}", "DBOS")

    def race(title: str, our_tool: str, their_tool: str) -> Race:
        ours = Entry("ours_agents", CONVERSATIONS, (our_tool,))
        return Race(
            title, "latency", ours, (Entry("peers.dbos_agents", CONVERSATIONS, (their_tool,)),), TARGET
        )

    return [
        races.run(each, empty, rounds)
        for each in (
            race("ms added to a model call and a tool call; DBOS does not record the tool", "plain", "plain"),
            race("the same; DBOS's tool is a step, so both record it", "plain", "step"),
            race("the same; each engine's tool is a step", "step", "step"),
        )
    ]
