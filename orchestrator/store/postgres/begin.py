"""How our transactions begin. Every setting is local to one, since behind a pooler we have no session."""

from collections.abc import Sequence

from sqlalchemy import Executable, Integer, cast, func, select

from orchestrator.store.database import LOCK_WAIT_S
from orchestrator.store.postgres.backends import OF_CLAIM, OURS

Step = tuple[bytes, Sequence[bytes]]

# Statistics on a queue's tables are always stale: they are empty at one moment and huge at the next. So the
# planner is left only the plans that use an index, and those it may keep.
_BY_INDEX = dict.fromkeys(
    ("enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "jit"), "'off'"
)
_SILENCE = "idle_in_transaction_session_timeout"
_LONGEST_SILENCE_S = 86_400


def _setting(settings: dict[str, str]) -> str:
    calls = (f"set_config('{name}', {value}, true)" for name, value in settings.items())
    return f"SELECT {', '.join(calls)}"


_WRITE = (
    _setting(
        _BY_INDEX
        | {
            "enable_sort": "'off'",
            "plan_cache_mode": "'force_generic_plan'",
            "lock_timeout": "$4",
            _SILENCE: "$1",
            "synchronous_commit": "$2",
            # So that `standbys.py` hears its warning.
            "client_min_messages": "'warning'",
        }
    )
    + f", pg_advisory_xact_lock_shared({OURS}, $3)"
).encode()
_READ = (
    _setting(_BY_INDEX | {_SILENCE: f"'{LOCK_WAIT_S}s'", "lock_timeout": "'50s'"})
    + f", pg_advisory_xact_lock_shared({OURS}, $1)"
).encode()


def to_write(key: int, silence_s: float, synchronous_commit: str, *, shared: bool) -> list[Step]:
    """Whatever the database's default level: a statement after a lock must see what its last holder wrote."""
    values = [b"%dms" % (silence_s * 1000), synchronous_commit.encode(), b"%d" % key]
    # We wait only for a run that another transaction is starting, or for a migration. Both limits are under
    # `deadlock_timeout`, and a group commit's is short, since its process's renewals wait too.
    values.append(b"50ms" if shared else b"250ms")
    return [(b"BEGIN ISOLATION LEVEL READ COMMITTED", ()), (_WRITE, values)]


def to_read(key: int, *, following: bool) -> list[Step]:
    """A follower's snapshot must be taken after its horizon, and so not when the transaction begins."""
    level = b"READ COMMITTED" if following else b"REPEATABLE READ"
    return [(b"BEGIN READ ONLY ISOLATION LEVEL " + level, ()), (_READ, [b"%d" % key])]


def to_lend(key: int, claim_keys: list[int], synchronous_commit: str, silence_s: float | None) -> Executable:
    """Its first column has the names of the synchronous standbys."""
    settings = {"synchronous_commit": synchronous_commit}
    if silence_s is not None:
        settings[_SILENCE] = f"{min(silence_s, _LONGEST_SILENCE_S) * 1000:.0f}ms"
    locks = [(OURS, key), *((OF_CLAIM, each) for each in claim_keys)]
    return select(
        func.current_setting("synchronous_standby_names"),
        *(func.set_config(name, value, True) for name, value in settings.items()),
        *(func.pg_advisory_xact_lock_shared(*(cast(half, Integer) for half in lock)) for lock in locks),
    )
