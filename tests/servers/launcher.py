"""Runs the command or a script in forks of a process that has done the imports, which take most time."""

import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

_TIMEOUT_S = 120


class Launcher:
    def __init__(self):
        pipe = subprocess.PIPE
        self._process = subprocess.Popen([sys.executable, "-P", __file__], stdin=pipe, stdout=pipe, text=True)

    def run(self, arguments, script=None):
        """In the caller's folder and environment. Gives the exit code and both outputs."""
        with tempfile.TemporaryDirectory() as folder:
            outputs = [f"{folder}/out", f"{folder}/err"]
            request = [script, arguments, str(Path.cwd()), dict(os.environ), outputs]
            print(json.dumps(request), file=self._process.stdin, flush=True)
            code = int(self._process.stdout.readline())
            return code, *(Path(each).read_text(encoding="utf-8") for each in outputs)

    def close(self):
        self._process.communicate()


def _serve():
    """Returns only in a child, with that child's request."""
    import alembic.command  # noqa: F401
    import fsspec  # noqa: F401

    import orchestrator.app.internal_api
    import orchestrator.app.worker_processes
    import orchestrator.cli.inputs.run_inputs
    import orchestrator.cli.main
    import orchestrator.store.postgres.database  # noqa: F401

    gc.freeze()
    for line in sys.stdin:
        if not (child := os.fork()):
            return json.loads(line)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    sys.exit()


if __name__ == "__main__":
    script, arguments, folder, environment, outputs = _serve()
    signal.alarm(_TIMEOUT_S)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    sys.argv[1:] = arguments
    if script is None:
        runpy.run_module("orchestrator", run_name="__main__")
    else:
        runpy.run_path(script, run_name="__main__")
