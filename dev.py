"""Runs the demo, console, tests, trials, linters, docs or benchmarks, after setting up `.venv` itself."""

import argparse
import hashlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
# `package` has its own, so that it can install while another command does.
VENV = ROOT / (".venv-package" if sys.argv[1:2] == ["package"] else ".venv")
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = BIN / ("python.exe" if os.name == "nt" else "python")
PEERS = ["absurd-sdk", "absurdctl", "dbos", "huey", "pgqueuer", "temporalio"]

# Each command's pip requirements, and the programs that it runs. Further arguments go to the last program.
COMMANDS = {
    "demo": (
        ["-e", "."],
        ["orchestrator run sagas/logistics.py shipment --each sagas/orders.csv --id order-{order_id}"],
    ),
    "console": (["-e", ".[server]"], ["orchestrator serve sagas/logistics.py --work"]),
    "test": (["-e", ".[all,test]", "pytest-xdist"], ["python -m pytest"]),
    "simulate": (["-e", ".[all,test]"], ["python -m tests.simulator"]),
    "chaos": (["-e", ".[all,test]"], ["python -m tests.chaos"]),
    "soak": (["-e", ".[all,test]"], ["python -m tests.chaos.soak"]),
    "lint": (
        ["-e", ".[all,test]", "ruff", "mypy", "import-linter", "types-pyyaml"],
        ["ruff check .", "ruff format --check .", "mypy --strict", "lint-imports"],
    ),
    # ruff lays out the signatures of the API's page.
    "docs": (["mkdocs", "mkdocs-material", "mkdocstrings-python", "ruff"], ["mkdocs build --strict"]),
    "package": (["build"], ["python .ci/check_package.py"]),
    "bench": (["-e", ".[all]", *PEERS, "matplotlib", "psutil"], ["python -m benchmarks"]),
    "swarm": (["-e", ".[all]", "matplotlib", "psutil"], ["python -m benchmarks.swarm"]),
}


def succeeds(*command):
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False


def pip():
    """The command for a pip that installs into `.venv`, which is made if it is absent or broken."""
    own = [PYTHON, "-m", "pip"]
    if succeeds(*own, "--version") or succeeds(sys.executable, "-m", "venv", "--clear", VENV):
        return own
    # Debian and Ubuntu ship `venv` without the part that installs pip.
    borrowed = [sys.executable, "-m", "pip", "--python", PYTHON]
    if succeeds(sys.executable, "-m", "venv", "--without-pip", VENV) and succeeds(*borrowed, "--version"):
        return borrowed
    sys.exit(f"{VENV} could not be made. On Debian or Ubuntu, run: sudo apt install python3-venv")


def set_up(name, requirements):
    """Does nothing, and needs no network, if the same was installed before."""
    inputs = [(ROOT / file).read_bytes() for file in ("pyproject.toml", "constraints.txt")]
    wanted = hashlib.sha256(repr([ROOT, requirements, inputs]).encode()).hexdigest()
    stamp = VENV / f"{name}.stamp"
    if stamp.exists() and stamp.read_text() == wanted and succeeds(PYTHON, "-V"):
        return
    print(f"Installing into {VENV.name} ...", file=sys.stderr, flush=True)
    install = [*pip(), "install", "--quiet", "--disable-pip-version-check", "-c", "constraints.txt"]
    if not sys.dont_write_bytecode:
        # Python then compiles only the files that it imports, which are few of them.
        install.append("--no-compile")
    if subprocess.run([*install, *requirements], cwd=ROOT).returncode:
        sys.exit("The installation failed; pip's message is above.")
    stamp.write_text(wanted)


def main():
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"This needs Python 3.11 or later, not {sys.version.split()[0]}.")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("more", nargs=argparse.REMAINDER, help="passed on, as in: test -k undo")
    arguments = parser.parse_args()
    requirements, lines = COMMANDS[arguments.command]
    set_up(arguments.command, requirements)
    programs = [line.split() for line in lines]
    programs[-1] += arguments.more
    for program, *rest in programs:
        if code := subprocess.run([BIN / program, *rest], cwd=ROOT).returncode:
            return code
    return 0


if __name__ == "__main__":
    sys.exit(main())
