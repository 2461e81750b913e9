import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from random import SystemRandom

from orchestrator.clock import steady

HOST = "127.0.0.1"
_START_S = 120


class Missing(Exception):
    """A program or a driver is not installed. The message says how to get it."""


def free_port():
    """Below the range of outgoing connections, one of which could take it before a slow server has."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, SystemRandom().randrange(10_000, 32_768)))
            return probe.getsockname()[1]


def program(name, package, *folders):
    path = os.pathsep.join([*map(str, folders), os.environ.get("PATH", ""), "/usr/sbin"])
    found = shutil.which(name, path=path) if os.name == "posix" else None
    if found is None:
        raise Missing(f"needs {name}: sudo apt install {package}")
    return found


def need_module(name, extra):
    if find_spec(name) is None:
        raise Missing(f"needs {name}: pip install -e '.[{extra}]'")


class Server:
    """A subclass has `command()`, and `greet()`, which raises until the server answers."""

    stop_signal = signal.SIGTERM

    def __init__(self, parent=None):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix=f"{type(self).__name__.lower()}-", dir=parent))
        (self.folder / "log").touch()
        self.environment = {}
        self._process = None
        # PostgreSQL and PgBouncer refuse to run as root, and no server needs to.
        self._user = {}
        if os.geteuid() == 0:
            import pwd

            nobody = pwd.getpwnam("nobody")
            os.chown(self.folder, nobody.pw_uid, nobody.pw_gid)
            self._user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}

    def __enter__(self):
        try:
            self.prepare()
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.stop()
        self.last_words = self.log()
        shutil.rmtree(self.folder, ignore_errors=True)

    def prepare(self):
        """Writes what the first start needs."""

    def start(self):
        self._process = self.launch(self.command())
        deadline = steady() + _START_S
        while True:
            try:
                return self.greet()
            except Exception as error:
                if self._process.poll() is not None or steady() > deadline:
                    raise RuntimeError(f"{type(self).__name__} did not start:\n{self.log()}") from error
            time.sleep(0.03)

    def stop(self, how=None):
        if self._process is not None:
            end(self._process, how or self.stop_signal)
        self._process = None

    def restart(self, how=None, pause_s=0):
        self.stop(how)
        time.sleep(pause_s)
        self.start()

    def revive(self):
        """Waits until it answers, and starts it again if it has ended by itself."""
        deadline = steady() + _START_S
        while self._process.poll() is None and steady() < deadline:
            with suppress(Exception):
                return self.greet()
            time.sleep(0.03)
        return self.restart()

    def log(self):
        return (self.folder / "log").read_text(errors="replace")

    def launch(self, command):
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "LANG": "C.UTF-8"}
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env=environment | self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                **self._user,
            )


def end(process, how):
    """The process leads a group of its own, and whatever is left of that is killed."""
    process.send_signal(how)
    with suppress(subprocess.TimeoutExpired):
        process.wait(30)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
