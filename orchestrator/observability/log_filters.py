"""This module adds the current run and step to log records, and redacts the records of this package."""

import logging

from orchestrator.current_attempt import CurrentAttempt, current
from orchestrator.limits import MAX_TRACEBACK_CHARS
from orchestrator.observability.error_text import PROCESS, traceback_of
from orchestrator.redaction import masked

FIELDS = "run_id", "saga", "step", "attempt", "worker"


class LogContext(logging.Filter):
    """This logging filter adds the current step's details to log records. Add it to a handler.

    Records get `run_id`, `saga`, `step`, `attempt` and `worker`, which are None outside a step.
    """

    def __init__(self) -> None:
        super().__init__()

    def filter(self, record: logging.LogRecord) -> bool:
        """Adds the current run, step and worker to the log record. No record is filtered out."""
        for name, value in fields_of(current.get()).items():
            record.__dict__.setdefault(name, value)
        return True


def fields_of(attempt: CurrentAttempt | None) -> dict[str, object]:
    return dict(zip(FIELDS, attempt._log_fields(), strict=True)) if attempt else dict.fromkeys(FIELDS)


def _redact(record: logging.LogRecord) -> bool:
    """Removes secrets from a log record.

    `exc_info` is dropped if the traceback holds a secret, and is otherwise kept for handlers that use it.
    """
    if isinstance(record.args, tuple):
        record.args = tuple(
            PROCESS.message(each) if isinstance(each, BaseException) else each for each in record.args
        )
    if (message := masked(original := record.getMessage(), (), MAX_TRACEBACK_CHARS)) != original:
        record.msg, record.args = message, ()
    if record.exc_info and (error := record.exc_info[1]) is not None:
        printed = traceback_of(error, record.exc_info[2])
        record.exc_text = (redacted := PROCESS.text(printed, MAX_TRACEBACK_CHARS)).removesuffix("\n")
        if redacted != printed:
            record.exc_info = None
    return True


logging.getLogger("orchestrator").addFilter(LogContext())
logging.getLogger("orchestrator").addFilter(_redact)
