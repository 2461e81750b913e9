"""What PostgreSQL's failures mean, to us and to a user."""

import re

from orchestrator.errors import StoreError
from orchestrator.store.database import DROPPED, Busy

EXISTS = "23505"
# A run's first event exists or is on its way, a lock was not had in time, or the server chose us to yield.
_CONTENTION = {EXISTS, "55P03", "40001", "40P01"}
# A serialization failure, or a deadlock: the whole transaction must be run again.
TRY_AGAIN = "40001", "40P01"
# A connection's failure, a shutdown, a transaction left open too long, or a primary that is now a standby.
_LOSS = ("08", "57P", "25P03", "25006")

# A failure to connect has no code, so its words must do.
_ADVICE = {
    "password|authentication failed": "Check the user and password in its URL",
    'database ".*" does not exist|no such database': "Check its name, or make it with `createdb`",
    'relation ".*orchestrator_.*" does not exist': DROPPED,
    'role ".*" does not exist': "Check the user in its URL",
    "pg_hba.conf": "Let this host and user in, in the server's pg_hba.conf",
    "connection option|invalid .* value|bad value": "Check the options in its URL",
    "resolve|translate host": "Check the host in its URL",
    "refused|timeout expired|No such file|unreachable|No route": "Check its host and port, and that it runs",
    "synchronous standby": "Check that the standbys in its synchronous_standby_names are running",
    "has not answered": "Check that it is running, and any proxy in front of it",
    "permission denied": "Grant the user that right; `orchestrator migrate` needs more than workers do",
    "No space left on device": "Free some space on the server's disk, and try again",
    "too many|remaining connection slots": "Raise max_connections, or put PgBouncer in front of it",
}
# psycopg's line for each address that it has tried.
_TRIED = re.compile(r"^- host: '(.*?)', port: '?(.*?)'?, hostaddr: .*?['e]: (.*)", re.M)


def is_contention(error: BaseException) -> bool:
    return code_of(error) in _CONTENTION


def is_loss(error: BaseException) -> bool:
    return code_of(error).startswith(_LOSS)


def is_unreachable(error: BaseException) -> bool:
    """Whether a try to connect got no answer at all, as opposed to a refusal, from any of the hosts."""
    return bool(re.search("timeout expired|unreachable|No route", str(error)))


def is_outage(error: BaseException) -> bool:
    """Whether a failure to connect may pass by itself, as in a restart or a failover."""
    words = "refused|starting up|shutting down|in recovery|read-only|hot standby|closed the connection"
    return isinstance(error, OSError) or is_unreachable(error) or bool(re.search(words, str(error)))


def code_of(error: BaseException) -> str:
    # pg8000 gives the fields of the server's message.
    if error.args and isinstance(error.args[0], dict):
        return str(error.args[0].get("C", ""))
    return str(getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or "")


def explain(error: BaseException, name: str, kind: type[StoreError] = StoreError) -> StoreError:
    if is_contention(error):
        return Busy(f"Another transaction in the database {name} holds what this one needs: {cause(error)}.")
    advice = next((advice for words, advice in _ADVICE.items() if re.search(words, cause(error))), None)
    return kind(f"The database {name} failed: {cause(error)}." + (f" {advice}." if advice else ""))


def cause(error: BaseException) -> str:
    """Gives the driver's first line without the address that it repeats, or one for each host."""
    tried = {f"{host}:{port}": _first_line(text) for host, port, text in _TRIED.findall(str(error))}
    if len(tried) > 1:
        each = "; ".join(f"{address}: {text}" for address, text in tried.items())
        return f"none of its hosts is a primary that answers ({each})"
    return _first_line(str(error)) or type(error).__name__


def _first_line(text: str) -> str:
    return re.sub(r"^.*failed: +(FATAL: +)?", "", text.strip().partition("\n")[0]).rstrip(".")
