"""The plan: a saga's graph and policies as data, recorded once and named by its hash."""

from hashlib import sha256
from typing import Literal

from pydantic import BaseModel, ConfigDict

Backoff = Literal["exponential", "constant"]
OnFailure = Literal["compensate", "skip", "escalate"]
WhenOpen = Literal["fail", "wait"]
Policy = Literal["pull", "round_robin"]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True)


class RetryPlan(_Part):
    """How often, and how many seconds apart, an action is tried."""

    max_attempts: int
    initial_delay: float
    max_delay: float
    backoff: Backoff
    jitter: bool


class ActionPlan(_Part):
    """The policy of a step's forward action, or of its compensation. `timeout` is in seconds.

    Only a worker with all the tags in `requires`, and named `pin` if that is given, may claim it.
    `set_for_saga` and `set_for_step` name the settings that a policy file gave in those scopes, which a
    worker's own file replaces only from a scope that is as narrow.
    """

    queue: str
    retry: RetryPlan
    timeout: float | None = None
    requires: tuple[str, ...] = ()
    pin: str | None = None
    set_for_saga: tuple[str, ...] = ()
    set_for_step: tuple[str, ...] = ()


class TaskPolicy(_Part):
    """The settings that a worker's policy file gives one task, in place of those in the run's plan."""

    retry: RetryPlan
    timeout: float | None = None
    on_failure: OnFailure | Literal["fallback"] = "compensate"


class BreakerPlan(_Part):
    """The circuit breaker of this name opens after so many failures in a row, for so many seconds."""

    name: str
    failure_threshold: int
    recovery_timeout: float
    when_open: WhenOpen


class StepPlan(_Part):
    """One step. An outside agent claims a `remote` one. `undo_unfinished`: undo it without a result too.

    With `when`, `each`, `key` or `affinity`, a preparation task first asks the saga's code for them.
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


class Plan(_Part):
    """A saga, steps in declared order. `timeout` is in seconds, as is the `grace` that steps get to stop."""

    saga: str
    version: int
    grace: float
    steps: tuple[StepPlan, ...]
    timeout: float | None = None
    on_end: ActionPlan | None = None
    on_escalation: ActionPlan | None = None

    def digest(self) -> str:
        return sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()[:32]


class QueuePlan(_Part):
    """A queue's settings. `spacing` is the least time between two claims. Times are in seconds."""

    concurrency: int | None = None
    per_key: int | None = None
    spacing: float | None = None
    max_depth: int | None = None
    policy: Policy = "pull"
    steal: bool = True
    steal_after: float = 0
