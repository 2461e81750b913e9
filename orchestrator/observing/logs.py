"""Puts the running attempt on log records."""

import logging

from orchestrator.running import Attempt, current

FIELDS = "run_id", "saga", "step", "attempt", "worker"


class LogContext(logging.Filter):
    """A logging filter, to add to a handler.

    Records get `run_id`, `saga`, `step`, `attempt` and `worker`, which are None outside a step.
    """

    def __init__(self) -> None:
        super().__init__()

    def filter(self, record: logging.LogRecord) -> bool:
        """Add the fields, and let every record pass."""
        for name, value in fields_of(current.get()).items():
            record.__dict__.setdefault(name, value)
        return True


def fields_of(attempt: Attempt | None) -> dict[str, object]:
    return dict(zip(FIELDS, attempt._log_fields(), strict=True)) if attempt else dict.fromkeys(FIELDS)


logging.getLogger("orchestrator").addFilter(LogContext())
