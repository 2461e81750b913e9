"""This module defines `Debounce`, which makes a burst of starts give one run."""

from dataclasses import dataclass
from uuid import UUID

from orchestrator.durations import Duration, seconds
from orchestrator.errors import InvalidInput
from orchestrator.limits import check_key_or_affinity


@dataclass(frozen=True, slots=True)
class Debounce:
    """A `Debounce` makes a burst of starts of one saga, with the same `key`, give one run.

    The run gets the input and labels of the latest start. It begins once `period` has passed without another
    start, or `max_wait` after the first start if that comes sooner.
    """

    key: str | int | UUID
    period: Duration
    max_wait: Duration | None = None

    def __post_init__(self) -> None:
        if check_key_or_affinity(self.key, "The key of a debounce") is None:
            raise InvalidInput("The key of a debounce is empty.")
        seconds(self.period, "The period of a debounce", zero=False)
        if self.max_wait is not None:
            seconds(self.max_wait, "max_wait of a debounce", zero=False)
