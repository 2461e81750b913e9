"""Worker processes. They are forked, so that 64 start as quickly as one."""

import multiprocessing
import time
from collections.abc import Callable, Iterable

from orchestrator import Orchestrator, Run, Saga

# Each database's name, and what gives the URL of an empty one.
Databases = dict[str, Callable[[], str]]


class Crew:
    def __init__(self, app: Orchestrator, url: str, sagas: Iterable[Saga], **options: object) -> None:
        self.processes: dict[str, multiprocessing.Process] = {}
        self._app, self._url, self._sagas, self._options = app, url, list(sagas), options

    def grow_to(self, count: int) -> None:
        """Workers are named `w00`, `w01` and so on."""
        self._app.queues()
        for name in (f"w{number:02}" for number in range(len(self.processes), count)):
            self.processes[name] = multiprocessing.get_context("fork").Process(
                target=self._work, args=(name,)
            )
            self.processes[name].start()
        while len(self._app.workers()) < count:
            time.sleep(0.05)

    def close(self) -> None:
        for process in self.processes.values():
            process.kill()
            process.join()

    def _work(self, name: str) -> None:
        Orchestrator(self._url, sagas=self._sagas).work(name=name, **self._options)


def ended(app: Orchestrator, runs: list[Run]) -> float:
    """When the last run completed, as a Unix time. It looks seldom, to leave the cores to the workers."""
    while app.runs(status="running", limit=1):
        time.sleep(0.1)
    statuses = app.runs(limit=len(runs))
    if {(each.id, each.status) for each in statuses} != {(run.id, "completed") for run in runs}:
        raise SystemExit("Some runs did not complete, so the work was not really done.")
    return max(each.ended_at for each in statuses).timestamp()
