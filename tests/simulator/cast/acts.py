"""What a generated step does with its `Context`. `execution.got` notes each answer, by the call's name."""

from contextlib import contextmanager

from sqlalchemy import text

from orchestrator import RunFailed

VOTERS = ["agent0", "agent1", "ana"]
DECISION_TIMEOUT_S = 0.5
_BOOK = text("INSERT INTO ledger VALUES (:run, :name, :fence)")


class WaitFailed(Exception):
    """Marks its cause as the outcome of a wait. The engine is given only that cause."""


def perform(world, ctx, execution, act):
    _ACTS[act["act"]](world, ctx, execution, act)


@contextmanager
def _waiting(execution, act):
    try:
        yield
    except (TimeoutError, RunFailed) as error:
        execution.got[act["name"]] = type(error).__name__
        if not act["caught"]:
            raise WaitFailed from error


def _checkpoint(world, ctx, execution, act):
    name = act["name"]

    def make():
        execution.made[name] = f"{name} by {ctx.fence}"
        world.faults.linger("in a step", 0.01)
        return execution.made[name]

    execution.got[name] = ctx.checkpoint(name, make)


def _transaction(world, ctx, execution, act):
    name = act["name"]

    def book(session):
        session.execute(_BOOK, {"run": ctx.run_id, "name": name, "fence": ctx.fence})
        execution.made[name] = f"{name} by {ctx.fence}"
        return execution.made[name]

    execution.got[name] = ctx.transaction(name, book)


def _emit(world, ctx, execution, act):
    ctx.emit("Noted", {"by": ctx.fence})


def _throttle(world, ctx, execution, act):
    ctx.progress(1, 2)
    ctx.throttle("service", "20/s")


def _sleep(world, ctx, execution, act):
    ctx.sleep(act["name"], act["seconds"])


def _signal(world, ctx, execution, act):
    with _waiting(execution, act):
        kind = int if act["typed"] else None
        execution.got[act["name"]] = ctx.wait_for(act["signal"], act["timeout"], act["name"], kind)


def _children(world, ctx, execution, act):
    how, saga, timeout = act["how"], act["saga"], act["timeout"]
    with _waiting(execution, act):
        if how in ("call", "two waves"):
            execution.got[act["name"]] = [ctx.call("a", saga, timeout=timeout)]
            if how == "two waves":
                ctx.spawn("b", saga)
            return
        first = ctx.spawn("a", saga)
        world.faults.linger("in a step", 0.01)
        both = [first, ctx.spawn("b", saga, after=[first] if act["chained"] else [])]
        if how == "gather":
            execution.got[act["name"]] = ctx.gather(both, timeout)
        elif how == "first":
            execution.got[act["name"]] = [ctx.first(both, timeout)]


def _update(world, ctx, execution, act):
    def add_one(value):
        world.faults.linger("in a step", 0.01)
        return {"count": (value or {"count": 0})["count"] + 1, "fence": ctx.fence}

    ctx.facts.update(act["key"], add_one)


def _marker(world, ctx, execution, act):
    ctx.markers.claim("spot", f"{ctx.fence} of {ctx.run_id}", ttl=0.5)


def _expect(world, ctx, execution, act):
    execution.expected = {act["key"]: ctx.facts.get(act["key"]).version}
    ctx.expect(execution.expected)


def _wait_for_fact(world, ctx, execution, act):
    with _waiting(execution, act):
        fact = ctx.wait_for_fact(act["key"], act["after"], act["timeout"], act["name"])
        execution.got[act["name"]] = fact.version


def _decision(world, ctx, execution, act):
    """A run's steps share one decision of each kind, so that several wait for the same."""
    decisions, kind = ctx.decisions, act["kind"]
    name, common = (
        f"{ctx.run_id} {kind} {act['default']}",
        {"timeout": DECISION_TIMEOUT_S, "authorities": ["boss"]},
    )
    if kind == "vote":
        decisions.vote(name, voters=VOTERS, default=act["default"], **common)
    elif kind == "consensus":
        decisions.consensus(name, members=VOTERS, proposal="yes", **common)
    else:
        decisions.auction(name, task="award", accept_within=0.4, default=None, **common)
    with _waiting(execution, act):
        outcome = ctx.decision(name, act["timeout"])
        execution.read = name, outcome.choice


_ACTS = {
    "checkpoint": _checkpoint,
    "transaction": _transaction,
    "emit": _emit,
    "throttle": _throttle,
    "sleep": _sleep,
    "signal": _signal,
    "children": _children,
    "update": _update,
    "marker": _marker,
    "expect": _expect,
    "wait for fact": _wait_for_fact,
    "decision": _decision,
}
