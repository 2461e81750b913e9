"""Runs the demo, console, tests, trials, linters, docs or benchmarks, after setting up `.venv` itself."""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, nullcontext
from pathlib import Path

ROOT = Path(__file__).resolve().parent
# What `test --newest` installs from conda-forge.
NEWEST = {"python": "3.15", "postgresql": "18"}
ON_NEWEST = sys.argv[1:2] == ["test"] and "--newest" in sys.argv
# `package` has its own, so that it can install while another command does.
VENV = ROOT / (".venv-newest" if ON_NEWEST else ".venv-package" if sys.argv[1:2] == ["package"] else ".venv")
BIN = VENV / ("Scripts" if os.name == "nt" else "bin")
PYTHON = BIN / ("python.exe" if os.name == "nt" else "python")
PEERS = ["absurd-sdk", "absurdctl", "asyncpg", "dbos", "huey", "pgqueuer", "temporalio", "uvloop"]

# Each command's pip requirements, and the programs that it runs. Further arguments go to the last program.
COMMANDS = {
    "demo": (
        ["-e", "."],
        ["orchestrator run sagas/logistics.py shipment --each sagas/orders.csv --id order-{order_id}"],
    ),
    "console": (["-e", ".[server]"], ["orchestrator serve sagas/logistics.py --work"]),
    "test": (["-e", ".[all,test]", "pytest-xdist", "mypy"], ["python -m pytest"]),
    "simulate": (["-e", ".[all,test]"], ["python -m tests.simulator"]),
    "chaos": (["-e", ".[all,test]"], ["python -m tests.chaos"]),
    "soak": (["-e", ".[all,test]"], ["python -m tests.chaos.soak"]),
    "lint": (
        ["-e", ".[all,test]", "ruff", "mypy", "import-linter", "types-jsonschema", "types-pyyaml"],
        ["ruff check .", "ruff format --check .", "mypy --strict", "lint-imports"],
    ),
    # ruff lays out the signatures of the API's page.
    "docs": (["mkdocs", "mkdocs-material", "mkdocstrings-python", "ruff"], ["mkdocs build --strict"]),
    "package": (["build"], ["python .ci/check_package.py"]),
    "bench": (["-e", ".[all,pydantic-ai]", *PEERS, "matplotlib", "psutil"], ["python -m benchmarks"]),
    "swarm": (["-e", ".[all]", "matplotlib", "psutil"], ["python -m benchmarks.swarm"]),
}


def succeeds(*command):
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except OSError:
        return False


def install_newest(folder, name, *more):
    """Makes a conda environment in `folder` that has the newest version of this program."""
    if os.name != "posix":
        sys.exit("--newest works only on Linux and macOS.")
    if shutil.which("micromamba") is None:
        sys.exit(
            "--newest installs Python and PostgreSQL from conda-forge with micromamba, which is not on your "
            "PATH. Install micromamba, or leave out --newest."
        )
    print(f"Installing {name} {NEWEST[name]} from conda-forge ...", file=sys.stderr, flush=True)
    create = ["micromamba", "create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
    if subprocess.run([*create, "--prefix", folder, f"{name}={NEWEST[name]}", *more], umask=0o022).returncode:
        sys.exit("The installation failed; micromamba's message is above.")


@contextmanager
def newest_postgres():
    """Gives the variables with which the tests use it, and require TLS."""
    # Under root the servers run as `nobody`, who may be unable to enter the checkout.
    with tempfile.TemporaryDirectory(prefix="postgresql-", dir="/var/tmp") as folder:
        Path(folder).chmod(0o755)
        install_newest(f"{folder}/conda", "postgresql")
        yield {"ORCHESTRATOR_TEST_POSTGRES": f"{folder}/conda/bin", "ORCHESTRATOR_TEST_TLS": "1"}


def pip():
    """The command for a pip that installs into `.venv`, which is made if it is absent or broken."""
    own = [PYTHON, "-m", "pip"]
    if ON_NEWEST:
        shutil.rmtree(VENV, ignore_errors=True)
        install_newest(VENV, "python", "pip")
        return own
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
    wanted = hashlib.sha256(repr([ROOT, requirements, inputs, ON_NEWEST and NEWEST]).encode()).hexdigest()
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
    if arguments.command == "test" and set(arguments.more) <= {"--full", "--newest"}:
        # Many tests wait for a lease or a process, so three can share two cores.
        programs[-1] += ["-n", "3", "--dist", "worksteal"]
    with newest_postgres() if ON_NEWEST else nullcontext({}) as variables:
        for program, *rest in programs:
            if code := subprocess.run(
                [BIN / program, *rest], cwd=ROOT, env=os.environ | variables
            ).returncode:
                return code
    return 0


if __name__ == "__main__":
    sys.exit(main())
