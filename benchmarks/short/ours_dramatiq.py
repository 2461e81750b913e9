"""saga-orchestrator through Dramatiq: this process starts sagas, and two `dramatiq` processes run them."""

import os
import sys

from benchmarks.contender import serve
from benchmarks.three_steps import fleet, rate, three_steps
from orchestrator import Orchestrator

if __name__ == "__main__":
    os.environ.update(ORCHESTRATOR_DB=sys.argv[1], BENCHMARK_BROKER=sys.argv[2])
app = Orchestrator(sagas=[three_steps], broker=os.environ["BENCHMARK_BROKER"])
broker = app.broker


def one_by_one(count: int) -> float:
    return rate(app, lambda: [app.start(three_steps, index) for index in range(count)])


def in_bulk(count: int) -> float:
    return rate(app, lambda: app.start_many(three_steps, range(count)))


if __name__ == "__main__":
    with fleet(app, 2, "dramatiq", "benchmarks.short.ours_dramatiq:broker", "--processes", "2"):
        serve(one_by_one, in_bulk)
    app.close()
