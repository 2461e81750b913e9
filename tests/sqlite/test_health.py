"""A file that can be read and not written."""

import os
import sqlite3
import sys
from contextlib import closing

import pytest

from orchestrator.app.doctor import examine
from tests.helpers import eventually, saga_of
from tests.http import servers


def health(http):
    return http.get(f"{http.root}/healthz").status_code


def test_an_open_transaction_is_named_and_makes_the_server_unhealthy(app, engine):
    run = app.start(saga_of(lambda ctx: None))
    with servers.served(app) as http:
        with engine.connect() as session:
            run.signal("paid", session=session)
            [finding] = [each for each in examine(app) if each.status == "fault"]
            why = str(run.explain())

            assert health(http) == 503
        assert health(http) == 200

    holder = f"Process {os.getpid()}" if sys.platform == "linux" else "Another connection"
    assert finding.detail.startswith(f"{holder} has held the database's write lock")
    assert finding.detail in why
    assert "worker" not in why


def test_a_health_check_keeps_the_users_version_and_sees_a_file_that_is_gone(app, tmp_path):
    app.runs()
    with closing(sqlite3.connect(tmp_path / "orchestrator.db")) as raw, servers.served(app) as http:
        raw.execute("PRAGMA user_version = 7")
        assert (health(http), raw.execute("PRAGMA user_version").fetchall()) == (200, [(7,)])
        (tmp_path / "orchestrator.db").unlink()

        eventually(lambda: health(http) == 503)


@pytest.mark.skipif(
    sys.platform != "linux", reason="needs Linux, to limit the size of another process's files"
)
def test_a_server_that_cannot_write_is_unhealthy_until_it_can(app, url, spawn):
    import resource

    app.runs()
    process, said = servers.command(spawn, "--db", url)
    with servers.Client(said["url"].rstrip("/"), None) as http:
        assert health(http) == 200
        before = resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        eventually(lambda: health(http) == 503)
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, before)

        assert health(http) == 200
