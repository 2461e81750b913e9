"""A PostgreSQL server that follows another, until it is promoted."""

from tests.helpers import eventually
from tests.servers.base import HOST
from tests.servers.postgres import PASSWORD, USER, Postgres, postgres_program


class Standby(Postgres):
    """It replicates from `port`, which may be a proxy's. Its primary knows it as "standby"."""

    def __init__(self, port, parent=None):
        super().__init__(parent)
        self._source = f"host={HOST} port={port} user={USER} password={PASSWORD} application_name=standby"

    def prepare(self):
        backup = [
            postgres_program("pg_basebackup"),
            "-d",
            self._source,
            "-D",
            "data",
            "-R",
            "-N",
            "-c",
            "fast",
        ]
        if self.launch(backup).wait():
            raise RuntimeError(self.log())

    def catch_up(self, primary):
        [(written,)] = primary.sql("SELECT pg_current_wal_flush_lsn()::text")
        eventually(lambda: self.sql("SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn", written)[0][0])

    def promote(self):
        assert self.sql("SELECT pg_promote()") == [(True,)]


def set_synchronous(server, names):
    """Returns once the server waits for these standbys, or with "" for none."""
    server.sql(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
    server.sql("SELECT pg_reload_conf()")
    eventually(lambda: server.sql("SHOW synchronous_standby_names") == [(names,)])
    # The checkpointer is the one that tells the others, and it reads its settings before a checkpoint.
    server.sql("CHECKPOINT")


def url_of(*servers, database="postgres"):
    return f"postgresql://{USER}:{PASSWORD}@{','.join(f'{HOST}:{each.port}' for each in servers)}/{database}"
