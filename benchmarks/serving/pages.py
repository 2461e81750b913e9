"""What the console's pages and the API's lists cost with few runs and with many."""

from contextlib import closing
from statistics import median
from time import perf_counter, sleep

from benchmarks.races import compared
from benchmarks.serving.server import Client, served
from orchestrator import Context, Orchestrator, Permanent, Saga
from orchestrator.app import internal_api

CHUNK = 5_000
RARE = 120
CALLS = 9
# Each kind is judged by its worst path. The rare runs are the oldest, so that a scan would pass all others.
PATHS = {
    "The overview and metrics": ["/console/data/overview", "/metrics"],
    "The console's runs": ["/console/data/runs", "/console/data/runs?after=order-300"],
    "filtered": [
        f"/console/data/runs?{query}"
        for query in (
            *("status=completed", "status=escalated", "saga=refund", "label=tier=gold", "label=tier=basic"),
            *("since=1d", "until={early}", "status=completed&since=1d", "saga=order&until={early}"),
            *(
                "status=completed&saga=refund",
                "status=escalated&saga=order",
                "status=escalated&status=running",
            ),
            *("status=escalated&label=tier=basic", "status=completed&label=tier=gold"),
            *(
                "label=tier=gold&label=shop=web",
                "label=shop=web&label=tier=gold",
                "status=completed&status=running",
            ),
        )
    ],
    "One run's page": ["/console/data/runs/order-300", "/console/data/runs/order-300?at=3"],
    "The API's lists of runs and events": [
        "/api/v1/runs",
        "/api/v1/runs?status=escalated",
        "/api/v1/events?after=2000&limit=100",
        "/api/v1/runs/order-300/events",
    ],
    "Its other lists": [
        f"/api/v1/{name}" for name in ("escalations", "queues", "workers", "facts", "decisions")
    ],
}

order, refund = Saga("order"), Saga("refund")


def _work(ctx: Context) -> None:
    if ctx.input == "stuck":
        raise Permanent("declined")


for _saga in (order, refund):
    _saga.step(_work, name="work", on_failure="escalate")


def fill(url: str, count: int) -> None:
    """By the engine itself."""
    with Orchestrator(url, sagas=[order, refund]) as app, app.worker():
        app.start_many(refund, [None] * RARE, labels={"tier": "gold", "shop": "web"})
        app.start_many(order, ["stuck"] * RARE, labels={"tier": "basic", "shop": "web"})
        for number in range(RARE):
            app.facts.put(f"stock/{number}", number, expected_version=0)
            app.decisions.vote(f"vote/{number}", voters=["ana"], timeout=86_400, default="no")
        for first in range(2 * RARE, count, CHUNK):
            ids = [f"order-{number}" for number in range(first, min(first + CHUNK, count))]
            app.start_many(order, [None] * len(ids), ids=ids, labels={"tier": "basic", "shop": "web"})
            while app.runs(status="running", limit=1):
                sleep(0.05)


def measure(small: str, large: str, rounds: int) -> list[bool]:
    # The overview counts the last seconds' runs anew, and would keep so slow a reading.
    sleep(20)
    (few, _), (many, _) = facts = _facts(small), _facts(large)
    with served(large) as one, served(small) as other, closing(Client(one)) as a, closing(Client(other)) as b:
        sides = (a, facts[1][1]), (b, facts[0][1])
        met = []
        for title, paths in PATHS.items():
            found = {
                path: [
                    tuple(_ms(client, path.format(early=early)) for client, early in sides)
                    for _ in range(rounds)
                ]
                for path in paths
            }
            worst = max(found, key=lambda path: median(first / second for first, second in found[path]))
            words = f"{title}, ms with {many:,} runs; with {few:,}: `{worst}`"
            met.append(compared(words, found[worst], "at most 2", lambda ratio: ratio <= 2, digits=2))
    return met


def _facts(url: str) -> tuple[int, str]:
    """How many runs there are, and a time by which only the rare ones had started."""
    with Orchestrator(url) as app:
        early = app.runs(status="escalated", limit=1)[0].created_at
        return internal_api.count_runs(app).total(), early.isoformat().replace("+00:00", "Z")


def _ms(client: Client, path: str) -> float:
    times = []
    for _ in range(CALLS):
        began = perf_counter()
        client.call(path)
        times.append(perf_counter() - began)
    return median(times) * 1000
