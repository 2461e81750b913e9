"""Starts the processes, keeps them under load, and samples them."""

import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from orchestrator.clock import steady
from tests.chaos.fork_server import own_environment
from tests.chaos.rig import Rig
from tests.chaos.soak.judge import sample
from tests.chaos.soak.load import TOKEN, Load
from tests.helpers import eventually
from tests.servers.base import end, free_port
from tests.servers.brokers import Redis
from tests.servers.postgres import Postgres

APP = "tests.chaos.soak.errands"
_SAMPLE_EVERY_S = 5


class Soak(Rig):
    def __init__(self, folder):
        super().__init__()
        self.loads = {}
        self.processes = {"client of both": psutil.Process()}
        self._folder = folder

    def _open(self):
        postgres, redis = self.enter_context(Postgres()), self.enter_context(Redis())
        for name, url in (("sqlite", f"sqlite:///{self._folder}/log.db"), ("postgres", postgres.url())):
            port = free_port()
            self.loads[name] = load = Load(url, port)
            self.enter_context(load.app)
            settings = {
                "ORCHESTRATOR_DB": url,
                "ORCHESTRATOR_ARCHIVE": str(self._folder / f"{name}-archive"),
                "ORCHESTRATOR_TOKEN": TOKEN,
            }
            self._start(f"{name} worker", settings, "orchestrator", "worker", APP)
            self._start(f"{name} server", settings, "orchestrator", "serve", APP, "--port", port)
        settings["SOAK_BROKER"] = redis.url()
        self._start("postgres dramatiq", settings, "dramatiq", f"{APP}:broker", "--processes", 1)
        eventually(self._all_answer)
        # The steps run in a descendant of `dramatiq`. A fork server, if there is one, has no threads.
        below = self.processes["postgres dramatiq"].children
        [self.processes["postgres dramatiq"]] = eventually(
            lambda: [each for each in below(recursive=True) if each.num_threads() > 1]
        )

    def run(self, seconds, rate):
        """Gives each process's samples. `rate` is the errands a second on each database."""
        samples = {name: [] for name in self.processes}
        began = next_errand = next_sample = steady()
        while steady() < began + seconds:
            for load in self.loads.values():
                load.start_errand()
            if steady() >= next_sample:
                next_sample += _SAMPLE_EVERY_S
                for load in self.loads.values():
                    load.look_around()
                for name, process in self.processes.items():
                    # One that has died would look flat.
                    if process.status() == psutil.STATUS_ZOMBIE:
                        raise RuntimeError(f"The {name} has ended.")
                    samples[name].append(sample(process))
            # No catching up after a stall, since the load must be steady.
            next_errand = max(next_errand + 1 / rate, steady())
            time.sleep(max(next_errand - steady(), 0))
        eventually(lambda: all(load.is_done() for load in self.loads.values()))
        return samples

    def _all_answer(self):
        with suppress(ConnectionError):
            workers = sum(len(load.app.workers()) for load in self.loads.values())
            return workers == 3 and all(load.request("/healthz") for load in self.loads.values())
        return False

    def _start(self, name, settings, *command):
        """Not a fork, whose resident memory would rise as it touched its parent's pages."""
        with (self._folder / f"{name}.log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", *map(str, command)],
                cwd=self._folder,
                env=own_environment() | settings,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.callback(end, process, signal.SIGKILL)
        self.processes[name] = psutil.Process(process.pid)
