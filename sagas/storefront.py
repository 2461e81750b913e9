"""A small web service in a process of its own, and the means to start, probe, break and stop it.

All that it has is in one folder. It needs a POSIX system.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

FAULTS = ("crash", "hang", "upstream", "config")

_PATIENCE_S = 20
_SILENCE_S = 2


class Storefront:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def install(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._configure({"upstream": True})

    def restart(self) -> None:
        """Safe to repeat. It raises unless the new process is healthy."""
        self.stop()
        with (self._folder / "log").open("w") as log:
            command = [sys.executable, "-I", __file__]
            child = subprocess.Popen(
                command, cwd=self._folder, stdout=log, stderr=log, start_new_session=True
            )
        _until(lambda: child.poll() is not None or self.complaint() is None, _PATIENCE_S)
        if complaint := self.complaint():
            raise RuntimeError(f"after a restart, {complaint}: {self.last_logged()}")

    def stop(self) -> None:
        if pid := self.pid():
            os.kill(pid, signal.SIGKILL)
            _until(lambda: self.pid() is None, _PATIENCE_S)
        (self._folder / "process").unlink(missing_ok=True)

    def suffer(self, fault: str) -> None:
        if fault in ("upstream", "config"):
            self._configure({"upstream": False} if fault == "upstream" else {})
        if fault in ("crash", "config"):
            self.stop()
        elif fault == "hang" and (pid := self.pid()):
            os.kill(pid, signal.SIGSTOP)

    def pid(self) -> int | None:
        """The process locks its file for as long as it lives, so an id that was reused is never given."""
        return self._process().get("pid")

    def complaint(self) -> str | None:
        """What a customer would say, if anything."""
        if (port := self._process().get("port")) is None:
            return "nothing is listening"
        try:
            with closing(HTTPConnection("127.0.0.1", port, timeout=_SILENCE_S)) as connection:
                connection.request("GET", "/health")
                status = connection.getresponse().status
        except (OSError, HTTPException) as error:
            return f"it does not answer ({error})"
        return None if status == 200 else f"it answers {status}"

    def has_pulse(self) -> bool:
        pulse = self._folder / "pulse"
        pulse.unlink(missing_ok=True)
        return self.pid() is not None and _until(pulse.exists, _SILENCE_S)

    def last_logged(self) -> str:
        return (self._folder / "log").read_text().strip().rpartition("\n")[2]

    def _configure(self, settings: dict[str, bool]) -> None:
        (self._folder / "config.json").write_text(json.dumps(settings))

    def _process(self) -> dict[str, int]:
        with suppress(FileNotFoundError), (self._folder / "process").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return dict(json.loads(file.read() or "{}"))
        return {}


def _until(holds: Callable[[], bool], patience_s: float) -> bool:
    deadline = time.monotonic() + patience_s
    while not (held := holds()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return held


def _has_upstream() -> bool:
    return bool(json.loads(Path("config.json").read_text())["upstream"])


class _Health(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if not (is_well := _has_upstream()):
            print("the upstream database is unreachable", flush=True)
        self.send_response(200 if is_well else 503)
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(HTTPServer):
    def service_actions(self) -> None:
        Path("pulse").touch()


if __name__ == "__main__":
    _has_upstream()
    with _Server(("127.0.0.1", 0), _Health) as server, Path("process").open("w") as own:
        fcntl.flock(own, fcntl.LOCK_EX)
        print(json.dumps({"pid": os.getpid(), "port": server.server_port}), file=own, flush=True)
        print("serving", flush=True)
        server.serve_forever(0.05)
