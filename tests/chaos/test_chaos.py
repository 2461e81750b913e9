"""The command, at a small size."""

import re
import subprocess
import sys

import pytest

from tests.chaos.setup import SETUPS
from tests.helpers import ROOT
from tests.servers.fixtures import missing


def chaos(*flags):
    """Gives the exit code, the output, and the table's cells by their row's name."""
    command = [sys.executable, "-m", "tests.chaos", "--seed=1", *flags]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if done.returncode == 2 and done.stderr.startswith("This needs"):
        missing(done.stderr.strip().removeprefix("This "))
    return (
        done.returncode,
        done.stdout + done.stderr,
        dict(re.findall(r"(?m)^(\S.*?)   +(\S+)$", done.stdout)),
    )


@pytest.mark.parametrize("setup", SETUPS)
def test_the_orders_add_up_through_every_kind_of_fault(setup):
    code, said, table = chaos(f"--setup={setup}", "--orders=100", "--faults=3")

    assert code == 0, said
    assert (table["starts acknowledged"], table["worker kills"], table["worker freezes"]) == ("100", "2", "1")
    assert "0" not in [
        table[name] for name in ("runs completed", "runs compensated", "entity calls", "leases expired")
    ]


def test_it_fails_if_the_orders_run_out_before_the_faults_have_landed(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    code, said, table = chaos("--setup=sqlite", "--orders=2", "--faults=30")

    assert (code, [name for name, cell in table.items() if cell == "NO"]) == (1, ["the faults landed"]), said
    assert list(tmp_path.glob("chaos-sqlite-*/database/log.db"))
