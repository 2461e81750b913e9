"""What else may be in the database while plain sagas are measured."""

import sqlalchemy

from benchmarks.three_steps import rate, three_steps
from orchestrator import Breaker, Context, Orchestrator, Queue, Saga
from orchestrator.store.tables import EVENTS, RUNS, TASKS

REAL_RUNS = 1_000
# A stream's id is "run:" and the time in hexadecimal. A copy has its number for the first four digits.
_KEPT_FROM = len("run:") + 5


def history(app: Orchestrator, url: str, count: int) -> Orchestrator:
    """So many finished runs: copies of real ones' rows, since the engine would take a quarter of an hour."""
    with app.worker():
        rate(app, lambda: app.start_many(three_steps, range(min(count, REAL_RUNS))))
    engine = sqlalchemy.create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    with engine.begin() as connection:
        span = connection.scalar(sqlalchemy.func.max(EVENTS.c.position))
        for table, place in ((EVENTS, "position"), (RUNS, "origin"), (TASKS, "origin")):
            of_runs = f"stream LIKE 'run:%' ORDER BY {place}"
            connection.execute(
                sqlalchemy.text(f"CREATE TEMP TABLE real AS SELECT * FROM {table} WHERE {of_runs}")
            )
            changed = {place: f"{place} + :shift", "stream": f":prefix || substr(stream, {_KEPT_FROM})"}
            columns = ", ".join(changed.get(name, name) for name in table.columns.keys())  # noqa: SIM118
            for copy in range(1, count // REAL_RUNS):
                connection.execute(
                    sqlalchemy.text(f"INSERT INTO {table} SELECT {columns} FROM real"),
                    {"shift": copy * span, "prefix": f"run:{copy:04x}"},
                )
            connection.exec_driver_sql("DROP TABLE real")
    settling = ["PRAGMA wal_checkpoint(TRUNCATE)"]
    if engine.name == "postgresql":
        last = f"SELECT setval('{EVENTS}_position_seq', max(position)) FROM {EVENTS}"
        settling = [last, "VACUUM ANALYZE", "CHECKPOINT"]
    with engine.execution_options(isolation_level="AUTOCOMMIT").connect() as connection:
        for statement in settling:
            connection.exec_driver_sql(statement)
        if connection.scalar(sqlalchemy.func.count(RUNS.c.ended_us)) <= count - REAL_RUNS:
            raise SystemExit("The history is shorter than was asked for.")
    engine.dispose()
    return app


def held_back(app: Orchestrator, url: str) -> Orchestrator:
    """Ready tasks that the worker serves, and that a key's limit and a queue's limit keep from starting."""
    other = Saga("other")
    other.step(lambda ctx: None, name="keyed", key=lambda ctx: "one", queue="keyed", after=[])
    other.step(lambda ctx: None, name="limited", queue="limited", after=[])
    app.close()
    queues = [Queue("keyed", per_key=1), Queue("limited", concurrency=1)]
    app = Orchestrator(url, sagas=[three_steps, other], queues=queues)
    for queue in queues:
        app.enqueue("holder", queue=queue.name, key="one")
        app.claim(queue.name, worker="agent", lease=86_400)
    app.start_many(other, [None] * 10)
    app.drain()
    if [each.ready for each in app.queues() if each.name != "default"] != [10, 10]:
        raise SystemExit("The limits hold back fewer tasks than they should.")
    return app


def features(app: Orchestrator, url: str) -> Orchestrator:
    """Another saga has used limits, keys, a breaker, a timeout and a fan-out, and now waits for a signal."""
    other = Saga("other", timeout=86_400)
    other.step(
        lambda ctx: ctx.item,
        name="limited",
        each=lambda ctx: range(3),
        key=lambda ctx: str(ctx.item),
        queue="limited",
        breaker=Breaker("vendor"),
    )

    @other.step
    def waits(ctx: Context) -> None:
        ctx.wait_for("never")

    app.close()
    queues = [Queue("limited", concurrency=2, per_key=1, rate="100/s", max_depth=1_000)]
    app = Orchestrator(url, sagas=[three_steps, other], queues=queues)
    app.start_many(other, [None] * 10)
    app.schedule("yearly", other, cron="0 0 1 1 *")
    app.facts.put("stock", 1, expected_version=0)
    app.decisions.vote("open", voters=["one"], timeout=86_400, default="no")
    app.work(until_idle=True)
    return app
