"""The tests run on the versions, and with the encryption, that they were asked for."""

import os
import shutil
import subprocess
import sys
from contextlib import closing

import psycopg
import pytest
from sqlalchemy import text

from dev import NEWEST
from tests.helpers import ROOT, one_step
from tests.servers.proxy import Proxy

_LINK = "SELECT current_setting('server_version'), ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


@pytest.fixture
def newest(request):
    if not request.config.getoption("newest"):
        pytest.skip("checks what `python3 dev.py test --newest` sets up")


def link_of(app):
    """Gives the server's major version, and whether the application's own connection is encrypted."""
    saga = one_step(lambda ctx: ctx.transaction("link", lambda db: [*db.execute(text(_LINK)).one()]))
    version, is_encrypted = app.run(saga).result()
    return version.partition(".")[0], is_encrypted


def test_the_newest_python_runs_the_tests_and_their_processes(newest, spawn):
    child = spawn("-V", stdout=subprocess.PIPE, text=True)

    assert sys.version.startswith(f"{NEWEST['python']}.")
    assert child.stdout.read().startswith(f"Python {NEWEST['python']}.")


@pytest.mark.parametrize("backend", ["postgres", "pgbouncer"])
def test_the_newest_postgresql_is_reached_only_over_tls(newest, app, backend, request):
    assert link_of(app) == (NEWEST["postgresql"], True)
    with pytest.raises(psycopg.OperationalError, match=r"no encryption|SSL required"):
        request.getfixturevalue(backend).connect(sslmode="disable")


def test_both_sides_of_the_proxy_are_encrypted(newest, postgres):
    with closing(Proxy(postgres)) as proxy, psycopg.connect(proxy.reroute(postgres.url())) as connection:
        assert (connection.pgconn.ssl_in_use, connection.execute(_LINK).fetchone()[1]) == (True, True)


@pytest.mark.skipif(os.name != "posix", reason="--newest needs Linux or macOS")
def test_newest_says_that_it_needs_micromamba(tmp_path):
    for name in ("dev.py", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)

    done = subprocess.run(
        [sys.executable, "dev.py", "test", "--newest"], env={"PATH": ""}, capture_output=True, text=True
    )

    assert (done.returncode, "Install micromamba, or leave out --newest." in done.stderr) == (1, True)
