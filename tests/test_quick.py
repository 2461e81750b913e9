"""The quick default leaves tests out, but never one that was asked for."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT, write
from tests.quick import SLOW

SOURCE = """
    import pytest

    @pytest.fixture
    def spawn(): ...

    @pytest.mark.parametrize("backend", ["sqlite", "postgres", "pgbouncer"])
    class TestBoth:
        def test_first(self, backend): ...
        def test_second(self, backend): ...

    def test_process(spawn): ...
"""


@pytest.mark.parametrize(
    ("arguments", "outcome"),
    [
        ([], "3 passed, 11 deselected"),
        (["-n", "1"], "3 passed"),
        (["--full"], "14 passed"),
        (["-n", "1", "tests/chaos"], "7 passed"),
        (["-k", "process"], "2 passed, 12 deselected"),
    ],
    ids=str,
)
def test_only_a_run_that_names_nothing_is_quick(arguments, outcome, monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)
    Path("tests/chaos").mkdir(parents=True)
    shutil.copy(ROOT / "tests/quick.py", "conftest.py")
    write("pytest.ini", "[pytest]\ntestpaths = tests")
    write("tests/test_plain.py", SOURCE), write("tests/chaos/test_slow.py", SOURCE)
    plugins = ["--disable-plugin-autoload"]
    if "-n" in arguments:
        plugins += ["-p", pytest.importorskip("xdist.plugin").__name__]

    command = [sys.executable, "-m", "pytest", "-q", *plugins, *arguments]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert printed.splitlines()[-1].startswith(f"{outcome} in ")
    assert ("--full" in printed) == outcome.startswith("3 ")


def test_what_is_listed_as_slow_exists():
    assert [each for each in SLOW if not (ROOT / each).exists()] == []
