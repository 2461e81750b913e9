"""mypy and pyright report the mistakes in a user's program, and nothing else."""

import json
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.helpers import ROOT
from tests.servers.fixtures import missing

USES = Path(__file__).with_name("typed_uses.py")
# The linters check these with mypy already.
SAGAS = ROOT / "sagas"


def output_of(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return done.stdout


def mypy(folder):
    if find_spec("mypy") is None:
        missing("mypy is not installed: pip install mypy")
    options = "--follow-imports=silent", "--output=json", f"--cache-dir={folder}"
    for line in filter(None, output_of(sys.executable, "-m", "mypy", *options, USES).splitlines()):
        if (found := json.loads(line))["severity"] == "error":
            yield ROOT / found["file"], found["line"], found["message"]


def pyright(folder):
    if (node := shutil.which("node")) is None:
        missing("pyright needs Node.js: sudo apt install nodejs")
    # The package's own command may look for a newer version on the internet.
    program = Path(find_spec("pyright").origin).with_name("dist") / "index.js"
    # The one rule beyond the defaults finds a misspelt status.
    settings = {"extraPaths": [str(ROOT)], "reportUnnecessaryComparison": "error"}
    # These two concern no type of ours.
    settings |= {"reportPossiblyUnboundVariable": "none", "reportIncompatibleVariableOverride": "none"}
    (folder / "pyrightconfig.json").write_text(json.dumps(settings))
    options = "--outputjson", "--project", folder, "--pythonpath", sys.executable
    for found in json.loads(output_of(node, program, *options, USES, SAGAS))["generalDiagnostics"]:
        if found["severity"] == "error":
            yield Path(found["file"]), found["range"]["start"]["line"] + 1, found["message"]


@pytest.mark.parametrize("checker", [mypy, pyright])
def test_a_checker_reports_the_wrong_lines_and_no_other(checker, tmp_path):
    lines = enumerate(USES.read_text(encoding="utf-8").splitlines(), 1)
    wrong = {(USES, number): line for number, line in lines if re.search("  # wrong$", line)}

    reported = {(path, number): message for path, number, message in checker(tmp_path)}

    false = [f"{path.name}:{number}: {reported[path, number]}" for path, number in reported.keys() - wrong]
    missed = [wrong[place] for place in wrong.keys() - reported]
    assert wrong
    assert not (false or missed), "\n".join(["False:", *sorted(false), "Missed:", *missed])
