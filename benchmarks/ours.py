"""saga-orchestrator with its default settings: one process that starts sagas and has one worker."""

import sys

from sqlalchemy import text

from benchmarks.contender import check_durable, p50_ms, serve
from benchmarks.three_steps import rate, three_steps
from orchestrator import Orchestrator
from orchestrator.store.statements import Statement

url = sys.argv[1]
app = Orchestrator(url, sagas=[three_steps])


def one_by_one(count: int) -> float:
    with app.worker():
        return rate(app, lambda: [app.start(three_steps, index) for index in range(count)])


def in_bulk(count: int) -> float:
    with app.worker():
        return rate(app, lambda: app.start_many(three_steps, range(count)))


def latency(count: int) -> float:
    with app.worker():
        return p50_ms(count, lambda index: app.start(three_steps, index).result())


def ask(sql: str) -> object:
    return app._runtime.database.write(lambda writer: writer.rows(Statement(text(sql)))[0][0])


check_durable(url, ask)
serve(one_by_one, in_bulk, latency)
app.close()
