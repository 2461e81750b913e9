"""The pytest plugin: throwaway applications, and runs' histories in the report of a test that fails.

pytest loads it in every project that has this package, so it imports the engine only when that is used.
"""

import os
import re
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

from orchestrator.errors import OrchestratorError
from orchestrator.text import safe

if TYPE_CHECKING:
    from orchestrator import Orchestrator, Run

_APPS = pytest.StashKey["list[Orchestrator]"]()
_MAX_RUNS = 5
_PROOF = re.compile(r"^Saga .* passed [\d,]+ scenarios?\b.*\nLeft out:(?:\n  - .*)+", re.MULTILINE)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("saga-orchestrator").addoption(
        "--saga-db",
        metavar="URL",
        help="a PostgreSQL database for saga_app, in which each test gets a schema. Default: a SQLite file",
    )


@pytest.fixture
def make_saga_app(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., "Orchestrator"]]:
    """Makes applications from `Orchestrator`'s keywords, all on this test's one throwaway database."""
    from orchestrator import Orchestrator
    from orchestrator.testing.temporary_database import throwaway_url

    folder, apps = tmp_path_factory.mktemp("sagas"), request.node.stash.setdefault(_APPS, [])
    with ExitStack() as stack:
        url = stack.enter_context(throwaway_url(request.config.getoption("--saga-db"), folder))

        def make(**options: Any) -> Orchestrator:
            own: dict[str, Any] = {"archive": folder / "archive", "artifacts": folder / "artifacts"}
            apps.append(app := stack.enter_context(Orchestrator(url, **own | options)))
            return app

        yield make


@pytest.fixture
def saga_app(make_saga_app: Callable[..., "Orchestrator"]) -> "Orchestrator":
    """An application on a throwaway database. A saga is registered when it is first started."""
    return make_saga_app()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    add = getattr(report.longrepr, "addsection", None)
    if add and call.when == "call" and call.excinfo and "orchestrator.app.run" in sys.modules:
        from orchestrator.testing.run_history import history

        try:
            for run in _runs_of(item, call.excinfo)[:_MAX_RUNS]:
                status = run.status()
                waits = f", waiting for {status.waiting_for}" if status.waiting_for else ""
                add(safe(f"run {run.id}: {status.status}{waits}"), history(run))
        except OrchestratorError as error:
            add("runs", safe(f"Their history cannot be read. {error}"))
    return report


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """What a proof has left out would otherwise be hidden with the output of its test."""
    passed = terminalreporter.stats.get("passed", []) if terminalreporter.verbosity >= 0 else []
    proofs = [(report.nodeid, found) for report in passed for found in _PROOF.findall(report.capstdout)]
    if proofs:
        terminalreporter.section("proofs")
    for test, found in proofs:
        terminalreporter.line(f"{test}\n{found}")


def _runs_of(item: pytest.Item, failure: pytest.ExceptionInfo[BaseException]) -> "list[Run]":
    """Those in the test's own variables, and then the latest in its throwaway database."""
    from orchestrator import Run

    frames = (entry.frame for entry in failure.traceback if os.fspath(entry.path) == os.fspath(item.path))
    runs = [value for frame in frames for value in frame.f_locals.values() if type(value) is Run]
    for app in item.stash.get(_APPS, [])[:1]:
        runs += [app.get(status.id) for status in app.runs(limit=10 * _MAX_RUNS) if status.parent is None]
    return list(dict.fromkeys(runs))
