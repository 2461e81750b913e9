import itertools
import os
import signal
from pathlib import Path

from tests.servers.base import HOST, Missing, Server, need_module, program
from tests.servers.tls import certify

USER, PASSWORD = "tester", "s3cret-word"
POOL_SIZE = 8


def postgres_program(name):
    """Finds it in the folder that ORCHESTRATOR_TEST_POSTGRES names, or else in the newest installation."""
    if folder := os.environ.get("ORCHESTRATOR_TEST_POSTGRES"):
        if not (path := Path(folder, name)).is_file():
            raise Missing(f"needs {name}, which is not in ORCHESTRATOR_TEST_POSTGRES ({folder})")
        return str(path)
    # Debian keeps each version's programs off the PATH.
    versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: -float(path.parent.name))
    return program(name, "postgresql", *versions)


class Endpoint(Server):
    def url(self, database="postgres"):
        return f"postgresql://{USER}:{PASSWORD}@{HOST}:{self.port}/{database}"

    def connect(self, database="postgres", **options):
        import psycopg

        return psycopg.connect(self.url(database), prepare_threshold=None, **options)

    def sql(self, statement, *parameters, database="postgres"):
        with self.connect(database, autocommit=True) as connection:
            cursor = connection.execute(statement, parameters or None)
            return cursor.fetchall() if cursor.description is not None else None

    def greet(self):
        self.sql("SELECT 1")


class Postgres(Endpoint):
    """With its default settings, durability included."""

    stop_signal = signal.SIGINT
    # Whether it refuses connections without TLS. Clients ask for TLS by default, so the URL is the same.
    tls = bool(os.environ.get("ORCHESTRATOR_TEST_TLS"))
    _serial = itertools.count(1)

    def prepare(self):
        need_module("psycopg", "postgres")
        (self.folder / "password").write_text(PASSWORD)
        initdb = [postgres_program("initdb"), "-D", "data", "-U", USER, "-E", "UTF8", "--no-sync"]
        # SCRAM, which is libpq's business and not ours, would be half of the cost of each connection.
        if self.launch([*initdb, "--auth=md5", "--pwfile=password"]).wait():
            raise RuntimeError(self.log())
        if self.tls:
            self._require_tls(self.folder / "data")

    def _require_tls(self, data):
        """Keeps all of it in the data folder, so that a standby made from a backup requires TLS too."""
        certify(self, data)
        with (data / "postgresql.conf").open("a") as settings:
            settings.write("ssl = on\n")
        (data / "pg_hba.conf").write_text("hostssl all all all md5\nhostssl replication all all md5\n")

    def command(self):
        return [postgres_program("postgres"), "-D", "data", "-h", HOST, "-p", self.port, "-k", ""]

    def backends(self, where="true"):
        """Gives the ids of the server processes that serve other clients."""
        clients = "backend_type = 'client backend' AND pid <> pg_backend_pid()"
        return [pid for (pid,) in self.sql(f"SELECT pid FROM pg_stat_activity WHERE {clients} AND {where}")]

    def new_database(self, options=""):
        name = f"db{next(self._serial)}"
        self.sql(f"CREATE DATABASE {name} {options}")
        return name


class PgBouncer(Endpoint):
    """In transaction mode, and it hands each transaction the server connection that has idled longest."""

    def __init__(self, postgres):
        super().__init__()
        self._postgres = postgres

    def prepare(self):
        (self.folder / "users").write_text(f'"{USER}" "{PASSWORD}"\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host={HOST} port={self._postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            "auth_type = plain\nauth_file = users\npool_mode = transaction\nserver_round_robin = 1\n"
            f"default_pool_size = {POOL_SIZE}\nserver_login_retry = 1\nserver_idle_timeout = 5\n"
        )
        if self._postgres.tls:
            certify(self, self.folder)
            with (self.folder / "pgbouncer.ini").open("a") as settings:
                settings.write(
                    "server_tls_sslmode = require\nclient_tls_sslmode = require\n"
                    "client_tls_cert_file = server.crt\nclient_tls_key_file = server.key\n"
                )

    def command(self):
        return [program("pgbouncer", "pgbouncer"), "pgbouncer.ini"]
