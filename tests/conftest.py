import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from freezegun import freeze_time

from orchestrator import Orchestrator
from tests.helpers import Result

pytest_plugins = ["tests.servers.fixtures"]


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("ORCHESTRATOR_", "PG", "LOGISTICS_DIR", "FORCE_COLOR")) and "_TEST_" not in name:
            monkeypatch.delenv(name)


@pytest.fixture
def backend():
    """A folder or a test overrides this to run on "postgres", or on that through "pgbouncer"."""
    return "sqlite"


@pytest.fixture
def url(backend, tmp_path, request, monkeypatch):
    """An empty database, for child processes too. The conformance suite reaches it only through this."""
    if backend == "sqlite":
        return f"sqlite:///{tmp_path}/orchestrator.db"
    url = request.getfixturevalue("empty_schema")
    monkeypatch.setenv("ORCHESTRATOR_DB", url)
    return url


@pytest.fixture
def make_app(url):
    """Each application has connections and caches of its own, as another process would."""
    apps = []

    def make(*sagas, **options):
        apps.append(Orchestrator(url, sagas=sagas, **options))
        return apps[-1]

    yield make
    for app in apps:
        app.close()


@pytest.fixture
def app(make_app):
    return make_app()


@pytest.fixture
def clock(backend, request):
    """Stops the log's clock, and this process's. `tick(seconds)` moves both."""
    start = "2026-03-01 09:00:00Z"
    if backend == "sqlite":
        with freeze_time(start) as frozen:
            yield frozen
        return
    server, database = map(request.getfixturevalue, ("postgres", "stopped_clock_database"))
    with server.connect(database, autocommit=True) as connection, freeze_time(start) as frozen:
        connection.execute("UPDATE clock SET at = %s", [start])

        def tick(seconds):
            frozen.tick(seconds)
            connection.execute("UPDATE clock SET at = at + make_interval(secs => %s)", [seconds])

        yield SimpleNamespace(tick=tick)


@pytest.fixture
def cli():
    def run(*arguments, **options):
        command = [sys.executable, "-m", "orchestrator", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, **options)
        return Result(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def spawn():
    """Starts Python processes, and kills those that are left."""
    processes = []

    def start(*arguments, **options):
        processes.append(subprocess.Popen([sys.executable, *map(str, arguments)], **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()
