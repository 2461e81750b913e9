"""This module defines the plan, which is a saga's steps and policies as data.

A plan is recorded once and named by its hash, so the names, order and defaults of its fields must not change.
"""

from hashlib import sha256
from typing import Literal

from pydantic import BaseModel, ConfigDict

BackoffKind = Literal["exponential", "constant"]
OnFailure = Literal["compensate", "skip", "escalate"]
WhenOpen = Literal["fail", "wait"]
QueuePolicy = Literal["pull", "round_robin"]


class _FrozenModel(BaseModel):
    """A `_FrozenModel` is the immutable base of the models that describe a saga's steps and settings."""

    model_config = ConfigDict(frozen=True)


class RetryPlan(_FrozenModel):
    """A `RetryPlan` says how many attempts a task gets, and how many seconds apart they are."""

    max_attempts: int
    initial_delay: float
    max_delay: float
    backoff: BackoffKind
    jitter: bool


class ActionPlan(_FrozenModel):
    """An `ActionPlan` holds the queue, retry policy and timeout of a step's function or of its compensation.

    `timeout` is in seconds. Only a worker that has all the tags in `requires`, and that is named `pin` if
    that is set, may claim the task.

    A policy file can override settings in the code. `set_for_saga` and `set_for_step` name the settings that
    such a file gave for the whole saga or for this step. A worker's own policy file replaces such a setting
    only with one that is at least as specific, so a saga's setting never replaces a step's.
    """

    queue: str
    retry: RetryPlan
    timeout: float | None = None
    requires: tuple[str, ...] = ()
    pin: str | None = None
    set_for_saga: tuple[str, ...] = ()
    set_for_step: tuple[str, ...] = ()


class TaskPolicy(_FrozenModel):
    """A `TaskPolicy` holds the retry, timeout and failure settings that a worker's policy file gives a task.

    They replace the settings in the plan that was recorded when the run started.
    """

    retry: RetryPlan
    timeout: float | None = None
    on_failure: OnFailure | Literal["fallback"] = "compensate"


class BreakerPlan(_FrozenModel):
    """A `BreakerPlan` configures the circuit breaker `name`.

    The breaker opens after `failure_threshold` failures in a row, and stays open for `recovery_timeout`
    seconds.
    """

    name: str
    failure_threshold: int
    recovery_timeout: float
    when_open: WhenOpen


class StepPlan(_FrozenModel):
    """A `StepPlan` describes one step of a saga.

    A `remote` step is claimed by an external agent. With `undo_unfinished`, the step is compensated even if
    it started and gave no result. `when`, `each`, `key`, `affinity` and `pin` say whether the step has a
    function for its condition, its fan-out items, its fairness key, its preferred worker and its only worker.
    A preparation task calls those functions before the step runs.
    """

    name: str
    after: tuple[str, ...] = ()
    priority: int = 0
    remote: bool = False
    on_failure: OnFailure | Literal["fallback"] = "compensate"
    do: ActionPlan
    undo: ActionPlan | None = None
    undo_unfinished: bool = True
    pivot: bool = False
    when: bool = False
    each: bool = False
    key: bool = False
    affinity: bool = False
    breaker: BreakerPlan | None = None
    pin: bool = False


class Plan(_FrozenModel):
    """A `Plan` describes one version of a saga, with its steps in the order of their declaration.

    `timeout` is the run's timeout in seconds. `grace` is how many seconds running steps get to stop when an
    undo begins. A `workflow` has one step, which is its function. The steps that a function calls are not in
    the plan, but in the run's `StepCalled` events.
    """

    saga: str
    version: int
    grace: float
    steps: tuple[StepPlan, ...]
    timeout: float | None = None
    on_end: ActionPlan | None = None
    on_escalation: ActionPlan | None = None
    workflow: bool = False
    on_question: ActionPlan | None = None

    @property
    def hooks(self) -> dict[str, ActionPlan]:
        """The hooks that the saga has, by name."""
        all_hooks = {
            "on_end": self.on_end,
            "on_escalation": self.on_escalation,
            "on_question": self.on_question,
        }
        return {name: hook for name, hook in all_hooks.items() if hook}

    def digest(self) -> str:
        """Returns the hash of the plan's content, which serves as the plan's id."""
        return sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:32]


class QueuePlan(_FrozenModel):
    """A `QueuePlan` holds a queue's settings. Times are in seconds.

    `spacing` is the minimum time between two claims.
    """

    concurrency: int | None = None
    per_key: int | None = None
    spacing: float | None = None
    max_depth: int | None = None
    policy: QueuePolicy = "pull"
    steal: bool = True
    steal_after: float = 0
