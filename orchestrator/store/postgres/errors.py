"""This module classifies PostgreSQL's errors, and turns them into messages that tell a user what to do."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import psycopg
from psycopg.errors import Diagnostic

from orchestrator.errors import StoreError
from orchestrator.store.database import REBUILD_ADVICE, Busy

# These are SQLSTATE codes. A unique violation means that another transaction has started the same run.
UNIQUE_VIOLATION = "23505"
SERIALIZATION_FAILURE = "40001"
NO_ACTIVE_TRANSACTION = "25P01"
_DEADLOCK = "40P01"
_LOCK_NOT_AVAILABLE = "55P03"
# After one of these, the whole transaction must be run again.
ROLLBACK_CODES = SERIALIZATION_FAILURE, _DEADLOCK
_CONTENTION = {UNIQUE_VIOLATION, _LOCK_NOT_AVAILABLE, *ROLLBACK_CODES}
# Prefixes of codes: a connection failure, a shutdown, an idle timeout, or a primary that is now a standby.
_CONNECTION_LOSS = ("08", "57P", "25P03", "25006")

# A failure to connect has no code, so the advice is chosen by the message.
_ADVICE = {
    "password|authentication failed": "Check the user and password in its URL",
    'database ".*" does not exist|no such database': "Check its name, or make it with `createdb`",
    'relation ".*orchestrator_.*" does not exist': REBUILD_ADVICE,
    'role ".*" does not exist': "Check the user in its URL",
    "pg_hba.conf": "Let this host and user in, in PostgreSQL's pg_hba.conf",
    "connection option|invalid .* value|bad value": "Check the options in its URL",
    "resolve|translate host": "Check the host in its URL",
    "refused|timeout expired|No such file|unreachable|No route": "Check its host and port, and that it runs",
    "synchronous standby": "Check that the standbys in its synchronous_standby_names are running",
    "has not answered": "Check that it is running, and any proxy in front of it",
    "permission denied": "Grant the user that right; `orchestrator migrate` needs more than workers do",
    "No space left on device": "Free some space on PostgreSQL's disk, and try again",
    "too many|remaining connection slots": "Raise max_connections, or put PgBouncer in front of it",
}
# Matches psycopg's line for each address that it has tried.
_TRIED = re.compile(r"^- host: '(.*?)', port: '?(.*?)'?, hostaddr: .*?['e]: (.*)", re.M)


class NoAnswer(psycopg.OperationalError):
    """PostgreSQL has neither answered in time, nor closed the connection."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"it has not answered for {seconds:.0f} s")


class StillCommitting(psycopg.OperationalError):
    """PostgreSQL is still working on a commit whose connection was lost, and waits for its disk or a standby.

    The write is not retried yet, since a further commit would also wait, and occupy another backend.
    """

    def __init__(self, *, awaits_standby: bool) -> None:
        super().__init__(f"a commit waits for {'a synchronous standby' if awaits_standby else 'its disk'}")


class UnconfirmedCommit(psycopg.OperationalError):
    """PostgreSQL has committed locally, but has stopped waiting for a synchronous standby to confirm that."""

    def __init__(self) -> None:
        super().__init__("its wait for a synchronous standby was cancelled")


class StandbyWarning:
    """This notice handler detects a commit whose wait for a synchronous standby was cancelled.

    Such a commit succeeds with only a warning, which has no code of its own and may be translated. So the
    handler recognises the warning by the C function that raised it.
    """

    def __init__(self) -> None:
        self.was_received = False

    def on_notice(self, notice: Diagnostic) -> None:
        self.was_received |= notice.source_function == "SyncRepWaitForLSN"


@contextmanager
def detecting_standby_warning(raw: object) -> Iterator[StandbyWarning | None]:
    """Watches, during the block, for PostgreSQL's warning that no standby has confirmed a commit.

    Yields the `StandbyWarning` that records it. Only psycopg allows this, so other drivers get None.
    """
    if not isinstance(raw, psycopg.BaseConnection):
        yield None
        return
    raw.add_notice_handler((warning := StandbyWarning()).on_notice)
    try:
        yield warning
    finally:
        raw.remove_notice_handler(warning.on_notice)


def is_contention(error: BaseException) -> bool:
    """Returns whether an error was caused by a concurrent transaction, so that a retry may succeed."""
    return code_of(error) in _CONTENTION


def is_connection_loss(error: BaseException) -> bool:
    """Returns whether an error means that the connection is of no further use."""
    return code_of(error).startswith(_CONNECTION_LOSS)


def is_unreachable(error: BaseException) -> bool:
    """Returns whether connecting got no answer at all from some host, as opposed to a refusal."""
    return bool(re.search("timeout expired|unreachable|No route", str(error)))


def is_outage(error: BaseException) -> bool:
    """Returns whether a failure to connect may end by itself, as in a restart or a failover."""
    words = "refused|starting up|shutting down|in recovery|read-only|hot standby|closed the connection"
    return isinstance(error, OSError) or is_unreachable(error) or bool(re.search(words, str(error)))


def code_of(error: BaseException) -> str:
    """Returns the SQLSTATE of any supported driver's error, or "" if the error has none."""
    # pg8000 gives the fields of PostgreSQL's message as a dict.
    if error.args and isinstance(error.args[0], dict):
        return str(error.args[0].get("C", ""))
    return str(getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or "")


def explain(error: BaseException, name: str, kind: type[StoreError] = StoreError) -> StoreError:
    """Turns a driver's error into one of ours, whose message says what to do.

    A conflict with another transaction gives `Busy`. Any other error gives the exception class `kind`.
    """
    if is_contention(error):
        return Busy(f"Another transaction in the database {name} holds what this one needs: {cause(error)}.")
    advice = next((advice for words, advice in _ADVICE.items() if re.search(words, cause(error))), None)
    return kind(f"The database {name} failed: {cause(error)}." + (f" {advice}." if advice else ""))


def cause(error: BaseException) -> str:
    """Returns a short text for a driver's error: its first line, without the server's address.

    If the driver tried several hosts, the text lists each host with its own error.
    """
    tried = {f"{host}:{port}": _first_line(text) for host, port, text in _TRIED.findall(str(error))}
    if len(tried) > 1:
        each = "; ".join(f"{address}: {text}" for address, text in tried.items())
        return f"none of its hosts is a primary that answers ({each})"
    return _first_line(str(error)) or type(error).__name__


def _first_line(text: str) -> str:
    return re.sub(r"^.*failed: +(FATAL: +)?", "", text.strip().partition("\n")[0]).rstrip(".")
