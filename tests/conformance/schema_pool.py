"""Hands one test's PostgreSQL tables on to a later one. Making them anew is much of a short test's work."""

from collections import deque

from orchestrator.store.tables import EVENTS, VERSION_TABLE

# So many stay idle, in case a thread of their last test is still on its way out.
_RESTING = 3
# Beyond this, the dead rows would cost more than new tables.
_MAX_EVENTS = 1_000
_KEPT = "orchestrator_format", VERSION_TABLE, "orchestrator_instance"


class Spares:
    """The used schemas of one database. It keeps no connection, since other tests restart the server."""

    def __init__(self, server, database):
        self._server = server
        self._database = database
        self._used = deque()

    def take_back(self, schema):
        self._used.append(schema)

    def fill(self, schema):
        """Gives this name to a used schema, emptied. If none will do, it is left absent."""
        if len(self._used) > _RESTING:
            with self._server.connect(self._database) as connection:
                while len(self._used) > _RESTING and not _renew(connection, self._used.popleft(), schema):
                    pass


def _renew(connection, old, new):
    run, sequence = connection.execute, f"{old}.orchestrator_events_position_seq"
    names = {name for (name,) in run("SELECT tablename FROM pg_tables WHERE schemaname = %s", [old])}
    if names != {*EVENTS.metadata.tables, *_KEPT}:
        return False
    if run(f"SELECT last_value FROM {sequence}").fetchone()[0] > _MAX_EVENTS:
        return False
    statements = [
        # As a replica, it passes the log's guards and leaves them in place.
        "SET LOCAL session_replication_role = replica",
        *(f"DELETE FROM {old}.{name}" for name in sorted(names.difference(_KEPT))),
        f"SELECT setval('{sequence}', 1, false)",
        f"ALTER SCHEMA {old} RENAME TO {new}",
        f"ALTER FUNCTION {new}.orchestrator_check_removal SET search_path = {new}",
    ]
    run("; ".join(statements))
    return True
