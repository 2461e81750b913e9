import gc
import os
import signal
import subprocess
import sys
from collections import defaultdict
from contextlib import closing, nullcontext, suppress
from types import SimpleNamespace

import freezegun
import pytest
from freezegun import freeze_time
from sqlalchemy import NullPool, create_engine, event, make_url, text

from orchestrator import Orchestrator
from tests.helpers import Result
from tests.servers.launcher import Launcher

pytest_plugins = ["tests.quick", "tests.servers.fixtures"]
PYTHONPATH = os.environ.get("PYTHONPATH")


def pytest_configure():
    # A shell's background job ignores Ctrl-C, and so would every process to which a test sends it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # By the stopped clock, `--durations` is wrong, and an older psycopg times out as soon as it connects.
    freezegun.configure(extend_ignore_list=["_pytest.timing", "psycopg_binary"])


def pytest_collection_finish():
    """Modules and collected tests are no garbage, and looking through them again and again takes long."""
    gc.collect()
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    """What was skipped and how to get it: a line for each reason, and not for each test."""
    skipped = defaultdict(list)
    for report in terminalreporter.stats.get("skipped", []):
        skipped[report.longrepr[2].removeprefix("Skipped: ")].append(report.nodeid.partition("/test_")[0])
    for reason, folders in skipped.items():
        terminalreporter.line(
            f"SKIPPED {len(folders)} in {', '.join(sorted(set(folders)))}: {reason}", yellow=True
        )


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in list(os.environ):
        if name.startswith(("ORCHESTRATOR_", "PG", "LOGISTICS_", "FORCE_COLOR")) and "_TEST_" not in name:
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
    # `advance` refuses the database that this names.
    if not {"advance", "aadvance"} & {*vars(request.module)}:
        monkeypatch.setenv("ORCHESTRATOR_DB", url)
    return url


@pytest.fixture
def engine(url):
    """A user's own engine on the same database. Names are looked for in the test's schema."""
    address = make_url(url)
    if "schema" not in address.query:
        return create_engine(url, poolclass=NullPool, connect_args={"timeout": 60})
    engine = create_engine(
        address.set(query={}), poolclass=NullPool, connect_args={"prepare_threshold": None}
    )
    schema = address.query["schema"]
    with engine.begin() as connection:
        connection.exec_driver_sql(f"CREATE SCHEMA IF NOT EXISTS {schema}")
    event.listen(
        engine, "begin", lambda connection: connection.exec_driver_sql(f"SET LOCAL search_path = {schema}")
    )
    return engine


@pytest.fixture
def sql(engine):
    """Runs a statement and commits it, as an outside tool would."""

    def run(statement, **parameters):
        with engine.begin() as connection:
            result = connection.execute(text(statement), parameters)
            return list(map(tuple, result)) if result.returns_rows else None

    return run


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


@pytest.fixture(scope="session")
def launcher():
    with closing(Launcher()) if sys.platform == "linux" else nullcontext() as started:
        yield started


@pytest.fixture
def cli(launcher):
    def run(*arguments, **options):
        arguments = list(map(str, arguments))
        # What Python itself reads as it starts needs a process of its own.
        if launcher and not (options or os.environ.get("PYTHONPATH") != PYTHONPATH):
            return Result(*launcher.run(arguments))
        command = [sys.executable, "-m", "orchestrator", *arguments]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, **options)
        return Result(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def spawn():
    """Starts Python processes, and kills those that are left."""
    processes = []

    def start(*arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        processes.append(subprocess.Popen(command, start_new_session=True, **options))
        return processes[-1]

    yield start
    for process in processes:
        if hasattr(os, "killpg"):
            # `dramatiq` leaves its children behind.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.communicate()
