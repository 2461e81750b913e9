"""Our connections are as safe as those of the user's engine, or are not made."""

import os
import ssl
import subprocess

import psycopg2
import pytest
from sqlalchemy import event, make_url, text

from orchestrator import InvalidInput, Orchestrator, StoreError
from orchestrator.store.statement_builders import Statement
from tests.servers.base import HOST, program
from tests.servers.fixtures import running
from tests.servers.postgres import PASSWORD, Postgres

IS_ENCRYPTED = Statement(text("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"))


class Plain(Postgres):
    tls = False


class Encrypting(Postgres):
    """Its certificate is `own.crt`, for its address alone. `other.crt` is a stranger's."""

    def prepare(self):
        super().prepare()
        for name in ("own", "other"):
            command = [program("openssl", "openssl"), "req", "-x509", "-nodes", "-subj", f"/CN={name}"]
            command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
            command += [
                "-addext",
                f"subjectAltName=IP:{HOST}",
                "-keyout",
                f"{name}.key",
                "-out",
                f"{name}.crt",
            ]
            if self.launch(command).wait():
                raise subprocess.SubprocessError(self.log())

    def command(self):
        files = f"--ssl_cert_file={self.folder}/own.crt", f"--ssl_key_file={self.folder}/own.key"
        return [*super().command(), "--ssl=on", *files]


@pytest.fixture(scope="module")
def plain():
    with running(Plain) as server:
        yield server


@pytest.fixture(scope="module")
def encrypting():
    with running(Encrypting) as server:
        yield server


def unverified():
    context = ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def is_encrypted(database):
    with Orchestrator(database) as app:
        return app._runtime.database.read(lambda connection: connection.rows(IS_ENCRYPTED)) == [(True,)]


@pytest.mark.parametrize(
    ("driver", "query", "arguments"),
    [
        ("psycopg", "", {"sslmode": "require"}),
        ("psycopg_async", "", {"sslmode": "require", "prepare_threshold": None}),
        ("psycopg2", "", {"sslmode": "require", "cursor_factory": psycopg2.extensions.cursor}),
        ("psycopg2", "", {"dsn": "sslmode=require"}),
        ("asyncpg", "?ssl=require&prepared_statement_cache_size=0", {}),
        ("asyncpg", "", {"ssl": "require", "statement_cache_size": 0, "command_timeout": 9, "timeout": 30}),
        ("asyncpg", "", {"ssl": unverified(), "server_settings": {"jit": "off"}}),
        ("pg8000", "", {"ssl_context": True, "tcp_keepalive": True}),
        ("pg8000", "", {"ssl_context": unverified(), "timeout": 30}),
    ],
)
def test_an_engine_that_requires_tls_gets_it_or_no_connection(
    engine_on, plain, encrypting, driver, query, arguments
):
    assert is_encrypted(engine_on(driver, encrypting.url() + query, connect_args=arguments))
    with pytest.raises(StoreError, match="SSL was required"):
        is_encrypted(engine_on(driver, plain.url() + query, connect_args=arguments))


@pytest.mark.parametrize(("driver", "option"), [("asyncpg", "ssl"), ("pg8000", "ssl_context")])
def test_a_contexts_authorities_and_host_check_are_kept(engine_on, encrypting, driver, option):
    def engine(authority, host=HOST, check_hostname=True):
        context = ssl.create_default_context(cafile=encrypting.folder / authority)
        context.check_hostname = check_hostname
        return engine_on(driver, encrypting.url().replace(HOST, host), connect_args={option: context})

    assert is_encrypted(engine("own.crt"))
    assert is_encrypted(engine("own.crt", "localhost", check_hostname=False))
    for wrong in (engine("other.crt"), engine("own.crt", "localhost")):
        with pytest.raises(StoreError):
            is_encrypted(wrong)


def test_true_means_to_asyncpg_that_the_system_must_trust_the_server(engine_on, encrypting, monkeypatch):
    engine = engine_on("asyncpg", encrypting.url(), connect_args={"ssl": True})
    monkeypatch.setenv("SSL_CERT_FILE", os.fspath(encrypting.folder / "other.crt"))
    with pytest.raises(StoreError, match="certificate verify failed"):
        is_encrypted(engine)
    monkeypatch.setenv("SSL_CERT_FILE", os.fspath(encrypting.folder / "own.crt"))

    assert is_encrypted(engine)


@pytest.mark.parametrize("driver", ["psycopg", "psycopg_async", "psycopg2"])
def test_a_hook_supplies_the_password_and_tls_even_if_it_is_added_late(engine_on, plain, encrypting, driver):
    def opened(server):
        engine = engine_on(driver, make_url(server.url()).set(password="expired"))
        with Orchestrator(engine) as app:

            @event.listens_for(getattr(engine, "sync_engine", engine), "do_connect")
            def supply(dialect, record, positional, named):
                named.update(password=PASSWORD, sslmode="require")

            return app.runs()

    assert opened(encrypting) == []
    with pytest.raises(StoreError, match="SSL was required"):
        opened(plain)


def test_asyncpgs_password_may_be_a_coroutine_function(engine_on, encrypting):
    async def password():
        return PASSWORD

    assert is_encrypted(engine_on("asyncpg", encrypting.url(), connect_args={"password": password}))


def test_what_cannot_be_carried_over_is_refused(engine_on, encrypting):
    url, revoking = encrypting.url(), ssl.create_default_context(cafile=encrypting.folder / "own.crt")
    revoking.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
    for engine, what in (
        (engine_on("psycopg2", url, creator=lambda: psycopg2.connect(url)), "the function that makes"),
        (engine_on("asyncpg", url, connect_args={"ssl": revoking}), "revocation lists"),
        (
            engine_on("asyncpg", url, connect_args={"ssl": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}),
            "authority",
        ),
    ):
        with pytest.raises(InvalidInput, match=f"{what}.*Give Orchestrator a URL"):
            Orchestrator(engine).runs()
