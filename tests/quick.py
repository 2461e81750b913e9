"""Chooses the tests of a quick run, which is one without `--full` that names no tests itself."""

import pytest

# Folders that need servers, a browser or many processes, and files that take several seconds of CPU.
SLOW = (
    "tests/agents/",
    "tests/examples/",
    "tests/dramatiq/",
    "tests/chaos/",
    "tests/cli/test_coordination.py",
    "tests/cli/test_history.py",
    "tests/cli/test_queues.py",
    "tests/conformance/test_event_loop.py",
    "tests/conformance/test_late_results.py",
    "tests/conformance/test_real_graphs.py",
    "tests/console/",
    "tests/postgres/",
    "tests/processes/",
    "tests/rules/test_machine.py",
    "tests/saga/test_type_checkers.py",
    "tests/security/test_oversized_input.py",
    "tests/http/test_serve_command.py",
    "tests/http/test_observability.py",
    "tests/http/test_schemathesis.py",
    "tests/simulator/",
    "tests/sqlite/test_cost.py",
    "tests/sqlite/test_families.py",
    "tests/sqlite/test_health.py",
    "tests/integrations/",
    "tests/testing/test_replayed_waits.py",
    "tests/testing/test_planted_faults.py",
    "tests/testing/test_plugin.py",
    "tests/testing/test_prove.py",
    "tests/testing/test_prove_workflows.py",
    "tests/testing/test_sagas.py",
)


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run every test, and not only the quick ones")
    parser.addoption(
        "--newest", action="store_true", help="with dev.py: use the newest Python, and PostgreSQL over TLS"
    )


def is_quick(config):
    is_named = config.args_source is pytest.Config.ArgsSource.ARGS
    return not (
        is_named or any(config.getoption(name, None) for name in ("full", "keyword", "markexpr", "lf"))
    )


def pytest_collection_modifyitems(config, items):
    """Leaves out what is slow or spawns a process, and all of a file's tests on PostgreSQL but the first."""
    if not is_quick(config):
        return
    kept, left_out, on_postgres = [], [], set()
    for item in items:
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        is_repeat = backend == "pgbouncer" or (backend == "postgres" and item.path in on_postgres)
        if is_repeat or item.nodeid.startswith(SLOW) or "spawn" in item.fixturenames:
            left_out.append(item)
            continue
        kept.append(item)
        if backend == "postgres":
            on_postgres.add(item.path)
    items[:] = kept
    config.hook.pytest_deselected(items=left_out)


def pytest_terminal_summary(terminalreporter, config):
    if is_quick(config):
        terminalreporter.line("These were the quick tests. To run them all: python3 dev.py test --full")
