"""The plan: a saga's graph and policies as data, recorded once and named by its hash."""

from hashlib import sha256
from typing import Literal

from pydantic import BaseModel, ConfigDict

Backoff = Literal["exponential", "constant"]
OnFailure = Literal["compensate", "skip", "escalate"]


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
    """The policy of a step's forward action, or of its compensation. `timeout` is in seconds."""

    queue: str
    retry: RetryPlan
    timeout: float | None = None


class StepPlan(_Part):
    """One step. An outside agent claims a `remote` one. `undo_unfinished`: undo it without a result too."""

    name: str
    after: tuple[str, ...] = ()
    priority: int = 0
    remote: bool = False
    on_failure: OnFailure = "compensate"
    do: ActionPlan
    undo: ActionPlan | None = None
    undo_unfinished: bool = True


class Plan(_Part):
    """A saga, steps in declared order. `grace` is the seconds that running steps get to stop."""

    saga: str
    version: int
    grace: float
    steps: tuple[StepPlan, ...]

    def digest(self) -> str:
        return sha256(self.model_dump_json().encode()).hexdigest()[:32]
