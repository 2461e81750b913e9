"""This module makes a burst of starts with the same key give one run.

Each key has a stream whose latest event names the run of its latest burst. While that run's start is still
delayed, another start replaces its input and delays it further.
"""

from orchestrator.durations import seconds
from orchestrator.engine.transaction import Transaction
from orchestrator.events.entities import BurstStarted
from orchestrator.events.envelope import DEBOUNCE_PREFIX, RUN_PREFIX
from orchestrator.rules.graph import Graph
from orchestrator.rules.lanes import shorten
from orchestrator.rules.run import ReplaceInput, StartRun, is_still_delayed
from orchestrator.saga.debounce import Debounce


def join_burst(
    transaction: Transaction,
    graph: Graph,
    debounce: Debounce,
    start: StartRun,
    start_id: str | None,
    actor: str,
) -> str | None:
    """Gives the input and labels to the run of the key's burst, and returns its stream, if there is one.

    A start that may be repeated has a `start_id`. The repeat changes nothing, and gets the same run.
    """
    if start_id is None:
        return _join(transaction, graph, debounce, start, actor)
    receipt = f"{DEBOUNCE_PREFIX}start:{start_id}"
    if isinstance(earlier := transaction.registers.lock_and_read(receipt).event, BurstStarted):
        return RUN_PREFIX + earlier.run
    joined = _join(transaction, graph, debounce, start, actor)
    run_id = start_id if joined is None else joined.removeprefix(RUN_PREFIX)
    transaction.registers.append(receipt, BurstStarted(run=run_id), actor, quietly=True)
    return joined


def _join(
    transaction: Transaction, graph: Graph, debounce: Debounce, start: StartRun, actor: str
) -> str | None:
    burst = transaction.registers.lock_and_read(_stream_of(graph, debounce)).event
    if not isinstance(burst, BurstStarted):
        return None
    stream = transaction.get(RUN_PREFIX + burst.run)
    state, now_us = stream.state, transaction.now_us
    # Another version of the saga may take another type of input.
    if not is_still_delayed(state, now_us) or state.graph.plan.version != graph.plan.version:
        return None
    delay = delay_s(debounce, (now_us - state.created_us) / 1e6)
    transaction.execute(stream, ReplaceInput(start.input, delay, start.labels), actor)
    return stream.id


def begin_burst(transaction: Transaction, graph: Graph, debounce: Debounce, run_id: str, actor: str) -> None:
    """Records that later starts with the key join this run. `join_burst` must have found no other."""
    transaction.registers.append(_stream_of(graph, debounce), BurstStarted(run=run_id), actor, quietly=True)


def delay_s(debounce: Debounce, burst_age_s: float) -> float:
    """Returns how long a burst's run waits after a start that comes this long after the burst's first."""
    period_s = seconds(debounce.period, "period")
    if debounce.max_wait is None:
        return period_s
    return max(min(period_s, seconds(debounce.max_wait, "max_wait") - burst_age_s), 0)


def _stream_of(graph: Graph, debounce: Debounce) -> str:
    # The length keeps the saga's name and the key apart, since either may hold a colon.
    saga = shorten(graph.plan.saga)
    return f"{DEBOUNCE_PREFIX}{len(saga)}:{saga}:{shorten(str(debounce.key))}"
