"""This pytest plugin gives tests applications on temporary databases, and adds run histories to failures.

pytest loads it in every project that has this package installed, so it imports the engine only when a test
uses it.
"""

import os
import re
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from orchestrator.errors import InvalidInput, OrchestratorError
from orchestrator.text import printable

if TYPE_CHECKING:
    from orchestrator import Orchestrator, Run

_APPS = pytest.StashKey["list[Orchestrator]"]()
_MAX_RUNS = 5
_PROOF = re.compile(r"^Saga .* passed [\d,]+ scenarios?\b.*\nLeft out:(?:\n  - .*)+", re.MULTILINE)


def pytest_addoption(parser: pytest.Parser) -> None:
    """Adds the option `--saga-db`."""
    parser.getgroup("saga-orchestrator").addoption(
        "--saga-db",
        metavar="URL",
        help="a PostgreSQL database for saga_app, in which each test gets a schema. Default: a SQLite file",
    )


@pytest.fixture
def make_saga_app(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., "Orchestrator"]]:
    """Returns a function that makes an `Orchestrator` from keywords, on this test's temporary database."""
    from orchestrator import Orchestrator

    folder, apps = tmp_path_factory.mktemp("sagas"), request.node.stash.setdefault(_APPS, [])
    with ExitStack() as stack:
        url = stack.enter_context(_temporary_database(request.config.getoption("--saga-db"), folder))

        def make(**options: Any) -> Orchestrator:
            folders: dict[str, Any] = {"archive": folder / "archive", "artifacts": folder / "artifacts"}
            apps.append(app := stack.enter_context(Orchestrator(url, **folders | options)))
            return app

        yield make


@pytest.fixture
def saga_app(make_saga_app: Callable[..., "Orchestrator"]) -> "Orchestrator":
    """Returns an application on a temporary database. A saga is registered when it is first started."""
    return make_saga_app()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Adds the histories of a failed test's runs to its report."""
    report = yield
    add_section = getattr(report.longrepr, "addsection", None)
    if add_section and call.when == "call" and call.excinfo and "orchestrator.app.run" in sys.modules:
        from orchestrator.testing.run_history import history

        try:
            for run in _runs_of(item, call.excinfo)[:_MAX_RUNS]:
                status = run.status()
                waits = f", waiting for {status.waiting_for}" if status.waiting_for else ""
                add_section(printable(f"run {run.id}: {status.status}{waits}"), history(run))
        except OrchestratorError as error:
            add_section("runs", printable(f"Their history cannot be read. {error}"))
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """Prints what each passed fault-injection test did not cover, since pytest hides passed tests' output."""
    passed = terminalreporter.stats.get("passed", []) if terminalreporter.verbosity >= 0 else []
    proofs = [(report.nodeid, found) for report in passed for found in _PROOF.findall(report.capstdout)]
    if proofs:
        terminalreporter.section("proofs")
    for test, found in proofs:
        terminalreporter.line(f"{test}\n{found}")


def _runs_of(item: pytest.Item, failure: pytest.ExceptionInfo[BaseException]) -> "list[Run]":
    """Returns the runs in the test's own variables, and then the latest runs in its temporary database."""
    from orchestrator import Run

    frames = (entry.frame for entry in failure.traceback if os.fspath(entry.path) == os.fspath(item.path))
    runs = [value for frame in frames for value in frame.f_locals.values() if type(value) is Run]
    for app in item.stash.get(_APPS, [])[:1]:
        runs += [app.get(status.id) for status in app.runs(limit=10 * _MAX_RUNS) if status.parent is None]
    return list(dict.fromkeys(runs))


@contextmanager
def _temporary_database(postgres: str | None, folder: Path) -> Iterator[str]:
    """Yields the URL of a SQLite file in the folder, or of a PostgreSQL schema that is dropped afterwards."""
    from orchestrator.store.database_url import database_at
    from orchestrator.store.postgres import url as postgres_url

    if postgres is None:
        yield str(folder / "orchestrator.db")
        return
    if not database_at(postgres).has_many_writers:
        raise InvalidInput("--saga-db takes a PostgreSQL URL. Leave it out for SQLite.")
    schema = f"saga_test_{os.urandom(8).hex()}"
    url = (
        postgres_url.parse(postgres)
        .update_query_dict({"schema": schema})
        .render_as_string(hide_password=False)
    )
    with closing(database_at(url)) as database:
        database.read(lambda _: None)
        try:
            yield url
        finally:
            with database.user_transaction() as connection:
                connection.exec_driver_sql(f"DROP SCHEMA {schema} CASCADE")
