"""Starts modules in forks of a process that has done the imports, so that a replacement costs little."""

import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
from contextlib import suppress

from tests.helpers import ROOT

_IMPORTS = (
    "dramatiq.brokers.redis",
    "dramatiq.cli",
    "orchestrator.app.internal_api",
    "orchestrator.cli.main",
    "orchestrator.app.worker_processes",
    "orchestrator.store.postgres.database",
    "sagas.logistics",
)


def own_environment():
    """Without the user's settings, which could lead a child to a database or service that is not ours."""
    foreign = ("ORCHESTRATOR_", "LOGISTICS_", "SOAK_", "PG", "OTEL_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
    return kept | {"PYTHONPATH": str(ROOT)}


class Nursery:
    """Each child leads a process group. All are killed when this closes, or when its owner dies."""

    def __init__(self, folder, environment):
        self._folder = folder
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=folder,
            env=own_environment() | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def start(self, name, *command):
        """Runs `python -m COMMAND`, with both outputs in `NAME.log`. Gives its process id."""
        (self._folder / f"{name}.log").touch()
        return self._ask("start", name, list(map(str, command)))

    def has_ended(self, pid):
        return self._ask("has ended", pid)

    def kill(self, pid):
        """Gives its exit code, which is its own if it had ended already."""
        return self._ask("kill", pid)

    def output(self, name):
        return (self._folder / f"{name}.log").read_text(errors="replace")

    def close(self):
        self._process.communicate()

    def _ask(self, *request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def _kill(pid):
    # A child is reaped only here, so until now its id cannot have gone to a stranger.
    os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve():
    """Returns only in a child, with that child's name and command."""
    children = set()
    with suppress(BrokenPipeError):
        for verb, subject, *rest in map(json.loads, sys.stdin):
            if verb == "start":
                if not (answer := os.fork()):
                    os.setpgid(0, 0)
                    return subject, *rest
                # Both do this, so that the group exists whichever runs first.
                os.setpgid(answer, answer)
                children.add(answer)
            elif verb == "kill":
                children.remove(subject)
                answer = _kill(subject)
            else:
                answer = os.waitid(os.P_PID, subject, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
            print(json.dumps(answer), flush=True)
    for pid in children:
        _kill(pid)
    sys.exit()


if __name__ == "__main__":
    for module in _IMPORTS:
        importlib.import_module(module)
    gc.freeze()
    name, sys.argv[:] = _serve()
    os.environ["ORCHESTRATOR_WORKER"] = name
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(f"{name}.log", os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(1, 2)
    runpy.run_module(sys.argv[0], run_name="__main__")
