"""One engine in a process of its own, which measures on request and checks that the work was done."""

import json
import os
import resource
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from typing import Self

import psutil

# The variable that has the id of PostgreSQL's main process.
SERVER_PID = "BENCHMARK_SERVER_PID"


class Figure(float):
    """A measurement. A rate also has the CPU milliseconds that each saga cost the engine, and PostgreSQL."""

    cpu_ms = server_cpu_ms = None


class Stopwatch:
    """Times its block, in which `count` sagas run. The CPU time of all child processes counts too."""

    def __enter__(self) -> Self:
        self._cpu_s, self._began = _cpu_seconds(), perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self._elapsed_s = perf_counter() - self._began
        self._cpu_s = [now - before for before, now in zip(self._cpu_s, _cpu_seconds(), strict=True)]

    def rate(self, count: int) -> Figure:
        figure = Figure(count / self._elapsed_s)
        figure.cpu_ms, figure.server_cpu_ms = (1000 * each / count for each in self._cpu_s)
        return figure


def _cpu_seconds() -> list[float]:
    """Of this process and of PostgreSQL, each with its descendants."""
    totals = [0.0, 0.0]
    for index, pid in enumerate(filter(None, (os.getpid(), os.environ.get(SERVER_PID)))):
        for process in (root := psutil.Process(int(pid)), *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                totals[index] += sum(process.cpu_times()[:4])
    return totals


class Contender:
    def __init__(self, module: str, *arguments: object, folder: Path | None = None) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"benchmarks.{module}", *map(str, arguments)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=folder,
        )
        self._answer()

    def measure(self, name: str, count: int) -> float:
        print(json.dumps([name, count]), file=self._process.stdin, flush=True)
        value, costs = self._answer()
        if costs:
            value = Figure(value)
            vars(value).update(costs)
        return value

    def close(self) -> None:
        self._process.communicate()

    def _answer(self):
        line = self._process.stdout.readline()
        if not line:
            raise SystemExit("A contender failed; its error is above.")
        return json.loads(line)


def serve(*measures: Callable[[int], float]) -> None:
    """The contender's side."""
    by_name = {measure.__name__: measure for measure in measures}
    print(json.dumps("ready"), flush=True)
    for line in sys.stdin:
        name, count = json.loads(line)
        value = by_name[name](count)
        print(json.dumps([value, vars(value) if isinstance(value, Figure) else {}]), flush=True)


def peak_megabytes(_: int) -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


@contextmanager
def running(command: Sequence[str], is_ready: Callable[[], object]) -> Iterator[None]:
    """Runs `python -m` with the command, from when it is ready."""
    with subprocess.Popen([sys.executable, "-m", *command], stderr=subprocess.DEVNULL) as process:
        try:
            while not is_ready():
                if process.poll() is not None:
                    raise SystemExit(f"The workers of `{command[0]}` did not start.")
                sleep(0.1)
            yield
        finally:
            process.terminate()


class Undone:
    """The compensations that have run. The failed third step has one too."""

    def __init__(self) -> None:
        self._steps: defaultdict[int, list[int]] = defaultdict(list)

    def note(self, saga: int, step: int) -> None:
        self._steps[saga].append(step)

    def check(self, count: int) -> None:
        if self._steps != {saga: [3, 2, 1] for saga in range(count)}:
            raise SystemExit("Not every step was undone once, last first, so the work was not really done.")
        self._steps.clear()


def check_results(results: list[int], steps: int = 3) -> None:
    """Saga i gets the input i, and each of its steps adds one."""
    if results != [index + steps for index in range(len(results))]:
        raise SystemExit("The results are wrong, so the work was not really done.")


def check_sum(total: int, count: int) -> None:
    """Of a fan-out in which item i gives i + 1."""
    if total != count * (count + 1) // 2:
        raise SystemExit("The sum is wrong, so the work was not really done.")


def check_counts(counts: list[int], before: int) -> None:
    """Of calls that each add one to a count, and return it."""
    if sorted(counts) != list(range(before + 1, before + len(counts) + 1)):
        raise SystemExit("A call was lost or repeated, so the work was not really done.")


def check_durable(url: str, ask: Callable[[str], object]) -> None:
    """`ask` runs a statement on the contender's own connection, and gives its one value."""
    if url.startswith("sqlite"):
        found, wanted = (ask("PRAGMA journal_mode"), ask("PRAGMA synchronous")), ("wal", 2)
    else:
        found, wanted = (ask("SHOW fsync"), ask("SHOW synchronous_commit")), ("on", "on")
    if found != wanted:
        raise SystemExit(f"Commits are not durable: {found}, not {wanted}.")


def p50_ms(count: int, one: Callable[[int], int]) -> float:
    """`one` starts a saga and waits for its result."""
    times, results = [], []
    for index in range(count):
        began = perf_counter()
        results.append(one(index))
        times.append(perf_counter() - began)
    check_results(results)
    return median(times) * 1000
