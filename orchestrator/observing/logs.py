"""Puts the running attempt on log records."""

import logging
from contextvars import ContextVar

FIELDS = "run_id", "saga", "step", "attempt", "worker"

# The `ctx` of the step that this thread or coroutine is in.
current: ContextVar[object] = ContextVar("orchestrator_attempt", default=None)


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


def fields_of(ctx: object) -> dict[str, object]:
    return {name: getattr(ctx, name, None) for name in FIELDS}


logging.getLogger("orchestrator").addFilter(LogContext())
