"""Records queues' settings and pauses, and refuses new work that a queue has no room for."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial

from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict, QueueFull
from orchestrator.events.envelope import QUEUE_PREFIX
from orchestrator.events.plan import QueuePlan
from orchestrator.events.types import Payload
from orchestrator.limits import MAX_COUNT
from orchestrator.queries import queues
from orchestrator.rules import queues as rules_queues
from orchestrator.rules.graph import Graph
from orchestrator.store import log
from orchestrator.store.database import Busy


def declare(transaction: Transaction, settings: Mapping[str, QueuePlan], actor: str) -> None:
    for name, plan in sorted(settings.items()):
        _change(transaction, name, partial(rules_queues.configure, settings=plan), actor)


def set_paused(
    transaction: Transaction, name: str, paused: bool, expected_version: int | None, actor: str
) -> None:
    if expected_version is not None:
        latest = transaction.registers.hold_latest(QUEUE_PREFIX + name)
        if latest.version != expected_version:
            message = f"Queue {name!r} is at version {latest.version}, not {expected_version}. Read it again."
            raise Conflict(message, queues.one(transaction.connection, name))
    _change(transaction, name, partial(rules_queues.pause, paused=paused), actor)


def make_room(transaction: Transaction, graph: Graph, runs: int, *, lock: bool) -> None:
    """Raises unless each of these new runs finds room in the queues of its first steps.

    A caller's own transaction takes no `lock`, which would hold up all other starts while it lasted.
    """
    for name, roots in Counter(graph.nodes[root].plan.do.queue for root in graph.roots).items():
        if most := transaction.survey.queues[name].settings.max_depth:
            if lock and not transaction.try_lock(f"depth:{name}"):
                raise Busy(f"Queue {name!r} is held by another transaction.")
            room = most - (runs - 1) * roots
            if (
                not _is_surely_under(transaction, name, room)
                and (depth := _count(transaction, name, most)) >= room
            ):
                raise QueueFull(_no_room(name, most, depth, runs, roots), name)


def _no_room(name: str, most: int, depth: int, runs: int, roots: int) -> str:
    fitting = -(-most // roots)
    advice = (
        "Try again once workers have caught up" if runs <= fitting else f"Start at most {fitting:,} at a time"
    )
    what = "this run" if runs == 1 else "all of these runs"
    return (
        f"Queue {name!r} has no room for {what}: its max_depth is {most:,}, and {depth:,} wait. "
        f"Nothing was started. {advice}."
    )


def _is_surely_under(transaction: Transaction, name: str, room: int) -> bool:
    """Each task that has come since the last count has an event, so a deep queue is seldom counted."""
    transaction.flush()
    depth, position = transaction.memory.depths.get(name, (room, 0))
    return depth < room and 0 <= log.last_position(transaction.connection) - position < room - depth


def _count(transaction: Transaction, name: str, most: int) -> int:
    position = log.last_position(transaction.connection)
    depth = queues.waiting(transaction.connection, name, most)
    # A count that stopped at its limit says nothing once the limit is raised.
    transaction.memory.depths[name] = depth if depth < most else MAX_COUNT, position
    return depth


def _change(
    transaction: Transaction, name: str, rule: Callable[[Payload | None], list[Payload]], actor: str
) -> None:
    if transaction.registers.insist(QUEUE_PREFIX + name, rule, actor):
        transaction.flush()
        transaction.survey_again()
