"""A database with some of everything, and the ways to compare two."""

from contextlib import suppress
from dataclasses import replace

from orchestrator import LeaseLost, Permanent, Queue, Retry, Saga, Trigger

PROJECTIONS = [
    f"orchestrator_{name}" for name in ("runs", "tasks", "labels", "registers", "decisions", "stakes")
]
LARGE = "large " * 50_000

keys = []
order, approval, family, restock = (Saga(name) for name in ("order", "approval", "family", "restock"))


@order.step
def reserve(ctx):
    return LARGE if ctx.input == "large" else f"reserved {ctx.input}"


@reserve.compensate(retry=Retry(1))
def release(ctx, result):
    if ctx.input == "stuck" and ctx.attempt == 1:
        raise Permanent("the depot is closed")


@order.step(each=lambda ctx: [1, 2])
def pack(ctx):
    return ctx.item * 10


@order.step
def charge(ctx):
    keys.append(ctx.idempotency_key)
    if ctx.input in ("declined", "stuck"):
        raise Permanent("card declined")
    return len(ctx.result(reserve))


@approval.step
def ask(ctx):
    waits = {
        "signal": lambda: ctx.wait_for("approved"),
        "fact": lambda: ctx.wait_for_fact("price").value,
        "decision": lambda: ctx.decision("vote").choice,
    }
    return waits[ctx.input]()


family.step(lambda ctx: ctx.gather([ctx.spawn(name, order, name) for name in ("one", "two")]), name="manage")
restock.step(lambda ctx: ctx.input["value"], name="note")
SAGAS = order, approval, family, restock
SETTINGS = {"queues": [Queue("default", concurrency=50)], "triggers": [Trigger(restock, on="stock/*")]}


def populate(app):
    """Six of the runs are compacted. Six are open, and one of those escalated."""
    for name in ("old", "declined", "large"):
        app.start(order, name, id=name, labels={"kind": name})
    app.start(family, id="family")
    app.drain()
    app.compact(0)
    app.decisions.vote("vote", voters=["ana"], timeout=3_000_000_000, default="no")
    app.facts.put("stock/ink", 3, expected_version=0)
    app.markers.claim("dock", "ana", ttl=3_000_000_000)
    app.schedule("nightly", order, "nightly", cron="0 3 29 2 *")
    for name in ("signal", "fact", "decision"):
        app.start(approval, name, id=name)
    for name in ("done", "stuck"):
        app.start(order, name, id=name, labels={"kind": name, "größe": "ü"})
    app.drain()
    app.start(order, "open", id="open")
    app.enqueue("lone", 5, id="lone", queue="agents")


def finish(app):
    app.get("signal").signal("approved", "yes")
    app.facts.put("price", 12, expected_version=0)
    app.decisions.get("vote").cast("ana", "go")
    app.escalations(saga="order")[0].resolve("retry", by="ana", reason="it is open again")
    app.claim("agents", worker="agent").complete(6)
    app.drain()

    results = {
        name: app.get(name).result(0) for name in ("signal", "fact", "decision", "open", "lone", "family")
    }
    assert results == {
        "signal": "yes",
        "fact": 12,
        "decision": "go",
        "open": 13,
        "lone": 6,
        "family": [12, 12],
    }
    assert app.get("large").result(0, of=reserve) == LARGE
    assert [app.get(name).status().status for name in ("stuck", "declined")] == ["compensated"] * 2
    assert app.markers.get("dock").winner == "ana"
    assert app.verify().faults == []


def statuses(app):
    """Apart from their versions, to which a snapshot adds one."""
    return {each.id: replace(each, version=0) for each in app.runs(limit=10_000)}


def rows(sql):
    return {table: set(sql(f"SELECT * FROM {table}")) for table in PROJECTIONS}


holding = Saga("holding")


@holding.step
def hold(ctx):
    price = ctx.facts.get("quote")
    ctx.markers.claim("crane", "ana", ttl=1)
    ctx.decisions.auction("haul", timeout=3_000_000_000, task="haul")
    ctx.facts.put("quote", price.value + 1, expected_version=price.version)
    ctx.spawn("detached", order, "detached", detach=True)
    ctx.first([ctx.spawn("fast", order, "fast"), ctx.spawn("slow", approval, "signal")])
    ctx.wait_for("go")
    return price.value


def populate_format_2(app):
    """Beside the rest: stored answers, what a task owns, dropped children, a late ending, a spare signal."""
    app.facts.put("quote", 40, expected_version=0)
    app.enqueue("late", id="late", queue="stalled", retry=Retry(1))
    claim = app.claim("stalled", worker="agent", lease=0.001)
    while app.get("late").status().ended_at is None:
        app.claim("stalled", worker="other")
    with suppress(LeaseLost):
        claim.fail("too late")
    app.start(holding, id="holding")
    app.drain()
    app.start(order, "spare", id="spare").signal("unheard", id="once")
    app.drain()


def finish_format_2(app):
    assert app.markers.get("crane").claims[0].held_by == "holding"
    assert app.get("spare").status().unconsumed_signals == {"unheard": 1}
    app.get("holding").signal("go")
    app.drain()

    assert (app.get("holding").result(0), app.facts.get("quote").value) == (40, 41)
    ends = {each.input: each.status for each in app.runs(parent="holding")}
    assert ends == {"detached": "completed", "fast": "completed", "signal": "cancelled"}
