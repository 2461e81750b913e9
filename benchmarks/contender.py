"""One engine in a process of its own, which measures on request and checks that the work was done."""

import json
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path


class Contender:
    def __init__(self, module: str, folder: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", f"benchmarks.{module}", str(folder)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._answer()

    def measure(self, name: str, count: int) -> float:
        print(json.dumps([name, count]), file=self._process.stdin, flush=True)
        return self._answer()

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
        print(json.dumps(by_name[name](count)), flush=True)


def check_results(results: list[int]) -> None:
    """Saga i gets the input i, and each of its three steps adds one."""
    if results != [index + 3 for index in range(len(results))]:
        raise SystemExit("The results are wrong, so the work was not really done.")


def check_durable(journal_mode: str, synchronous: int) -> None:
    if (journal_mode, synchronous) != ("wal", 2):
        raise SystemExit(f"Not WAL with synchronous=FULL: {journal_mode}, {synchronous}.")
