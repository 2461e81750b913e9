"""Installs the package as users do, and runs a saga of their own outside the checkout.

The wheel is built from the sdist, and gets the oldest dependencies that `pyproject.toml` allows. The
install from a git URL is of the last commit, and gets the pinned ones, without any extra.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
import venv
import zipfile
from itertools import chain
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
# Large, and only for tests that are not run here.
UNUSED = "playwright", "schemathesis"


def run(*command, cwd, code=0):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    if done.returncode != code:
        sys.exit(f"{' '.join(map(str, command))} ended with {done.returncode}:\n{done.stdout}{done.stderr}")
    return done.stdout


def expect(found, wanted):
    if found != wanted:
        sys.exit(f"Expected {wanted!r}, but found {found!r}.")


def build_wheel(folder):
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)
    [wheel] = folder.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    expect({name.split("/")[0] for name in names if ".dist-info/" not in name}, {"orchestrator"})
    static = (ROOT / "orchestrator/console/static").iterdir()
    expect(
        {"orchestrator/py.typed", *(each.relative_to(ROOT).as_posix() for each in static)} - set(names), set()
    )
    return wheel


def install(folder, *requirements):
    venv.create(folder)
    python = folder / "bin" / "python"
    # Compiling every file would take longer than all that is done with them.
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", *requirements, cwd=folder)
    return folder / "bin"


def use(programs, home):
    """A user's project has a `migrations`, an `events` and a `sagas` of its own."""
    for name in ("migrations", "events", "sagas"):
        (home / name).mkdir(parents=True)
        (home / name / "__init__.py").write_text("raise RuntimeError('not yours')")

    def orchestrator(*arguments, code=0):
        return json.loads(run(programs / "orchestrator", *arguments, "--json", cwd=home, code=code))

    orchestrator("init")
    orchestrator("migrate")
    for cents, code, outcome in ((100, 0, "completed"), (900_000, 1, "compensated")):
        order = json.dumps({"item": "book", "cents": cents})
        status = orchestrator("run", "checkout.py", "checkout", "--input", order, code=code)
        expect(status["status"], outcome)
        expect(orchestrator("replay", status["id"]), status)
    run(programs / "python", "-m", "pytest", cwd=home)


def lack_extras(programs, home):
    for command in ("serve", "mcp"):
        done = subprocess.run([programs / "orchestrator", command], cwd=home, capture_output=True, text=True)
        expect((done.returncode, "pip install 'saga-orchestrator[" in done.stderr), (2, True))


def use_servers(programs, home):
    """A few of our own tests, copied away from the source, so that they run on what was installed."""
    shutil.copytree(ROOT / "tests", home / "tests")
    chosen = "plain_dramatiq and postgres or each_driver and postgres or lost_commits or notifications_alone"
    chosen += " or makes_one_and_stops or over_stdio or to_a_collector"
    served = "tests/http/test_serve_command.py", "tests/http/test_observability.py", "tests/mcp"
    folders = "tests/dramatiq", "tests/conformance", "tests/postgres", *served
    run(programs / "python", "-m", "pytest", *folders, "-k", chosen, cwd=home)


def main():
    extras = [needs for extra, needs in PROJECT["optional-dependencies"].items() if extra != "all"]
    needs = [each for each in chain(PROJECT["dependencies"], *extras) if not each.startswith(UNUSED)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        oldest = install(
            folder / "oldest", build_wheel(folder), *(need.replace(">=", "==") for need in needs)
        )
        use(oldest, folder / "first")
        use_servers(oldest, folder / "servers")
        print("sdist, wheel, oldest dependencies: ok", flush=True)
        pinned = install(folder / "pinned", "-c", ROOT / "constraints.txt", f"git+{ROOT.as_uri()}", "pytest")
        use(pinned, folder / "second")
        lack_extras(pinned, folder / "second")
        print("git URL, pinned dependencies: ok")


main()
