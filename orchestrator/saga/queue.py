"""This module defines `Queue`, with which users set a queue's limits and policy."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass
from typing import get_args

from orchestrator.durations import Duration, seconds, spacing
from orchestrator.errors import DefinitionError, short_repr
from orchestrator.events.plan import QueuePlan, QueuePolicy
from orchestrator.limits import MAX_COUNT, check_choice, check_int, check_list_of, check_name


@dataclass(frozen=True, slots=True)
class Queue:
    """A `Queue` declares a task queue's limits, and how its tasks are shared among workers.

    The settings are stored on first use, and apply to every process. `concurrency` limits how many tasks run
    at once, and `per_key` how many with the same `key=`, such as a tenant. `rate`, such as `"100/s"`, spaces
    their starts evenly. When `max_depth` tasks are waiting, starting a run raises `QueueFull`.

    The policy `"round_robin"` assigns tasks to the workers in turn, each of which has its own backlog. With
    `steal`, an idle worker may take a task that has waited in another worker's backlog for `steal_after`.
    """

    name: str
    _: KW_ONLY
    concurrency: int | None = None
    per_key: int | None = None
    rate: str | float | None = None
    max_depth: int | None = None
    policy: QueuePolicy = "pull"
    steal: bool = True
    steal_after: Duration = 0

    def __post_init__(self) -> None:
        _plan_of(self)


def plans_of(queues: Iterable[Queue]) -> dict[str, QueuePlan]:
    """Checks an application's `queues=` argument, and returns the settings to store, by queue name."""
    plans: dict[str, QueuePlan] = {}
    for queue in check_list_of(queues, Queue, "queues"):
        name, plan = _plan_of(queue)
        if plans.setdefault(name, plan) != plan:
            raise DefinitionError(f"Queue {name!r} is declared twice, with different settings.")
    return plans


def _plan_of(queue: Queue) -> tuple[str, QueuePlan]:
    name = check_name(queue.name, "A queue's name", DefinitionError)
    of = f"of queue {name!r}"

    def limit(setting: str) -> int | None:
        value = getattr(queue, setting)
        return None if value is None else check_int(value, f"{setting} {of}", 1, MAX_COUNT, DefinitionError)

    if not isinstance(queue.steal, bool):
        raise DefinitionError(f"steal {of} must be True or False, not {short_repr(queue.steal)}.")
    return name, QueuePlan(
        concurrency=limit("concurrency"),
        per_key=limit("per_key"),
        spacing=None
        if queue.rate is None
        else spacing(queue.rate, f"In queue {name!r}, rate", DefinitionError),
        max_depth=limit("max_depth"),
        policy=check_choice(queue.policy, f"policy {of}", get_args(QueuePolicy), DefinitionError),
        steal=queue.steal,
        steal_after=seconds(queue.steal_after, f"steal_after {of}", DefinitionError),
    )
