"""This module records the settings and pauses of queues, and refuses new runs when a queue is full."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

from orchestrator.engine.non_run_streams import RegisterRule
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict, QueueFull
from orchestrator.events.envelope import QUEUE_PREFIX
from orchestrator.events.plan import QueuePlan
from orchestrator.limits import MAX_COUNT
from orchestrator.queries import queues
from orchestrator.rules import queues as queue_rules
from orchestrator.rules.graph import Graph
from orchestrator.store import log
from orchestrator.store.database import Busy


def declare(transaction: Transaction, settings: Mapping[str, QueuePlan], actor: str) -> None:
    """Records the settings of each queue, unless the log already has the same settings."""
    for name, plan in sorted(settings.items()):
        _update(transaction, name, partial(queue_rules.configure, settings=plan), actor)


def set_paused(
    transaction: Transaction, name: str, paused: bool, expected_version: int | None, actor: str
) -> None:
    """Pauses or resumes a queue. Raises `Conflict` if the queue is not at `expected_version`."""
    if expected_version is not None:
        latest = transaction.registers.lock_and_read(QUEUE_PREFIX + name)
        if latest.version != expected_version:
            message = f"Queue {name!r} is at version {latest.version}, not {expected_version}. Read it again."
            raise Conflict(message, queues.status(transaction.connection, name))
    _update(transaction, name, partial(queue_rules.pause, paused=paused), actor)


def check_depth(transaction: Transaction, graph: Graph, runs: int, *, lock: bool) -> None:
    """Raises `QueueFull` unless the queues of a saga's first steps have room for this many new runs.

    Pass `lock=False` in a caller's own transaction, where a lock would block all other starts until it ended.
    """
    for name, tasks_per_run in Counter(graph.nodes[root].plan.do.queue for root in graph.roots).items():
        if max_depth := transaction.queues.settings[name].settings.max_depth:
            if lock and not transaction.runs.try_lock(f"depth:{name}"):
                raise Busy(f"Queue {name!r} is held by another transaction.")
            # The queue must still be under its limit when the last of the runs starts.
            limit = max_depth - (runs - 1) * tasks_per_run
            if (
                not _is_surely_under(transaction, name, limit)
                and (depth := _count_depth(transaction, name, max_depth)) >= limit
            ):
                raise QueueFull(_queue_full_message(name, max_depth, depth, runs, tasks_per_run), name)


def _queue_full_message(name: str, max_depth: int, depth: int, runs: int, tasks_per_run: int) -> str:
    max_runs = -(-max_depth // tasks_per_run)
    advice = (
        "Try again once workers have caught up"
        if runs <= max_runs
        else f"Start at most {max_runs:,} at a time"
    )
    what = "this run" if runs == 1 else "all of these runs"
    return (
        f"Queue {name!r} has no room for {what}: its max_depth is {max_depth:,}, and {depth:,} wait. "
        f"Nothing was started. {advice}."
    )


def _is_surely_under(transaction: Transaction, name: str, limit: int) -> bool:
    """Returns whether the last count of a queue proves that it still has fewer than `limit` waiting tasks.

    Each task added since that count has an event, so the queue cannot have grown by more than the log has.
    """
    transaction.flush()
    depth, position = transaction.cache.depths.get(name, (limit, 0))
    return depth < limit and 0 <= log.last_position(transaction.connection) - position < limit - depth


def _count_depth(transaction: Transaction, name: str, max_depth: int) -> int:
    position = log.last_position(transaction.connection)
    depth = queues.count_waiting(transaction.connection, name, max_depth)
    # A count that stopped at `max_depth` must prove nothing, in case that setting is raised later.
    transaction.cache.depths[name] = depth if depth < max_depth else MAX_COUNT, position
    return depth


def _update(transaction: Transaction, name: str, rule: RegisterRule, actor: str) -> None:
    if transaction.registers.update(QUEUE_PREFIX + name, rule, actor):
        transaction.flush()
        transaction.queues.reload_snapshot()
