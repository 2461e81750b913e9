"""What `orchestrator serve` costs: its pages at two sizes, its idle waiters, and its agents' rate."""

from collections.abc import Callable

from benchmarks import races
from benchmarks.serving import agents, idle, pages


def measure(database: str, empty: Callable[[], str], rounds: int, runs: int) -> list[bool]:
    races.heading(f"The server on {database}", "compared with")
    met = agents.measure(empty, rounds) + idle.measure(empty())
    if runs:
        small, large = empty(), empty()
        pages.fill(small, 1_000)
        pages.fill(large, 10 * runs)
        met += pages.measure(small, large, rounds)
    return met
