"""What a generated step does with its `Context`, and its own notes on that.

`execution.got` has what each checkpoint or wait gave, `reads` each answer, and `calls` each call in order.
"""

from contextlib import contextmanager, nullcontext, suppress
from math import inf
from types import SimpleNamespace

from sqlalchemy import text

from orchestrator import BudgetExceeded, Conflict, Refused, Run, RunFailed
from orchestrator.durations import to_datetime
from tests.simulator.actors.agent_work import AgentWork, finish

VOTERS = ["agent0", "agent1", "ana"]
DECISION_TIMEOUT_S = 0.5
_BOOK = text("INSERT INTO ledger VALUES (:run, :name, :fence)")


class WaitFailed(Exception):
    """Marks its cause as the outcome of a wait. The engine is given only that cause."""


def perform(world, ctx, execution, act):
    execution.act = act["name"]
    _ACTS[act["act"]](world, ctx, execution, act)


@contextmanager
def _calling(world, execution, kind, counts_as=1):
    """`passed` is how many calls it had got through before. `ran`: a function of its own was called."""
    passed = sum(each.counts_as for each in execution.calls if each.is_through)
    call = SimpleNamespace(kind=kind, counts_as=counts_as, passed=passed, began=world.disk.position)
    call.act, call.ran, call.is_through = execution.act, False, kind == "wait"
    call.ended = inf
    execution.calls.append(call)
    try:
        yield call
    except Exception:
        call.ended = world.disk.position
        raise
    call.ended, call.is_through = world.disk.position, True


@contextmanager
def _waiting(world, execution, act, counts_as=1):
    try:
        with _calling(world, execution, "wait", counts_as):
            yield
    except (TimeoutError, RunFailed, Refused) as error:
        execution.got[act["name"]] = type(error).__name__
        if not act["caught"]:
            raise WaitFailed from error


@contextmanager
def _inner_wait(world, execution):
    """It lies before the end of its checkpoint. Once it is over, the next event is that checkpoint's."""
    with _calling(world, execution, "wait", counts_as=0.5) as call:
        try:
            yield
        except Exception:
            execution.calls.remove(call)
            raise
    execution.calls.remove(call)


def _within_budget(act):
    return suppress(BudgetExceeded) if act["caught"] else nullcontext()


def _reading(world, execution, name, get):
    """`truth` is what a fresh read may give, where the step can tell."""
    began = world.disk.position
    value = get()
    execution.reads[name] = SimpleNamespace(value=value, began=began, ended=world.disk.position)
    vars(execution.reads[name]).update(truth=None, is_of_fact=False)
    return value


def _read_fact(world, ctx, execution, name):
    earliest = world.disk.versions.get("fact:count", 0)
    version = _reading(world, execution, name, lambda: ctx.facts.get("count").version)
    execution.reads[name].is_of_fact = True
    execution.reads[name].truth = range(earliest, world.disk.versions.get("fact:count", 0) + 1)
    return version


def _read(world, ctx, execution, act):
    name = act["name"]
    if act["of"] == "fact":
        _read_fact(world, ctx, execution, name)
    elif act["of"] == "marker":
        _reading(world, execution, name, lambda: _line_of(ctx.markers.get("spot")))
    else:
        _reading(world, execution, name, ctx.now)
        execution.reads[name].truth = [to_datetime(world.scheduler.now_us())]


def _line_of(marker):
    return [(each.agent, each.sequence) for each in marker.claims]


def _checkpoint(world, ctx, execution, act):
    """One that is `flaky` may fail, and the step then goes on without it."""
    name, is_flaky = act["name"], act.get("flaky")

    def make():
        call.ran, value = True, f"{name} by {ctx.fence}"
        work = AgentWork(world, ctx, execution, within=name, maker=value)
        for each in act.get("inside", ()):
            with _inner_wait(world, execution) if each["kind"] == "ask" else nullcontext():
                finish(getattr(work, each["kind"])(each))
        if is_flaky and world.faults.are_on and world.chance(0.6):
            raise ConnectionError(f"{name} failed for {ctx.fence}")
        execution.made[name] = value
        world.faults.linger("in a step", act.get("takes", 0.01) if world.faults.are_on else 0.01)
        return execution.made[name]

    try:
        with _within_budget(act), _calling(world, execution, "checkpoint") as call:
            execution.got[name] = ctx.checkpoint(name, make)
    except TimeoutError as error:
        if not act["caught"]:
            raise WaitFailed from error
    except ConnectionError as error:
        if not is_flaky or type(error) is not ConnectionError:
            raise
        execution.caught[name] = SimpleNamespace(text=str(error), ended=world.disk.position)


def _transaction(world, ctx, execution, act):
    name = act["name"]

    def book(session):
        call.ran = True
        session.execute(_BOOK, {"run": ctx.run_id, "name": name, "fence": ctx.fence})
        execution.made[name] = f"{name} by {ctx.fence}"
        return execution.made[name]

    with _calling(world, execution, "transaction") as call:
        execution.got[name] = ctx.transaction(name, book)


def _differ(world, ctx, execution, act):
    """Code that takes one of two ways by chance, which a step must not do."""
    way = execution.way = int(world.faults.are_on and world.chance(0.5))
    if act["by"] == "value":
        with _calling(world, execution, "way"):
            ctx.facts.put(f"way {ctx.idempotency_key}", f"way {way}", expected_version=0)
        # A retry may replace a write that was the last thing before the step's own failure.
        with _calling(world, execution, "checkpoint") as call:
            ctx.checkpoint("went on", lambda: setattr(call, "ran", True))
    elif act["by"] == "name" or not way:
        with _calling(world, execution, "way") as call:
            ctx.checkpoint(f"way {way}", lambda: setattr(call, "ran", True))


def _emit(world, ctx, execution, act):
    ctx.emit("Noted", {"by": ctx.fence})


def _throttle(world, ctx, execution, act):
    ctx.progress(1, 2)
    ctx.throttle("service", "20/s")


def _sleep(world, ctx, execution, act):
    with _waiting(world, execution, act):
        ctx.sleep(act["name"], act["seconds"])


def _signal(world, ctx, execution, act):
    with _waiting(world, execution, act):
        kind = int if act["typed"] else None
        execution.got[act["name"]] = ctx.wait_for(act["signal"], act["timeout"], act["name"], kind)


def _stream(world, ctx, execution, act):
    finish(AgentWork(world, ctx, execution).stream(act))


def _spend(world, ctx, execution, act):
    with _within_budget(act):
        finish(AgentWork(world, ctx, execution).spend(act))


def _ask(world, ctx, execution, act):
    with _waiting(world, execution, act):
        finish(AgentWork(world, ctx, execution).ask(act))


def _start(world, ctx, execution, act):
    """The input says which task asks."""
    with _calling(world, execution, "start") as call:
        call.run = world.scheduler.process.app.start("errand", ctx.idempotency_key).id


def _send(world, ctx, execution, act):
    """To the root of its family, which may have ended or be undoing."""
    root = Run(world.scheduler.process.app._runtime, ctx.run_id.partition("/")[0])
    with suppress(Refused), _calling(world, execution, "send"):
        root.signal(act["signal"], ctx.idempotency_key)


def _children(world, ctx, execution, act):
    how, saga, timeout = act["how"], act["saga"], act["timeout"]

    def spawn(name, after=()):
        with _calling(world, execution, "spawn"):
            return ctx.spawn(
                name, saga, after=after, detach=name in act["detached"], budget=world.budget_of(saga)
            )

    if how in ("call", "two waves"):
        with _waiting(world, execution, act, counts_as=2):
            execution.got[act["name"]] = [ctx.call("call", saga, timeout=timeout)]
        if how == "two waves" and isinstance(execution.got[act["name"]], list):
            spawn("b")
        return
    first = spawn("a")
    world.faults.linger("in a step", 0.01)
    both = [first, spawn("b", [first] if act["chained"] else [])]
    if how != "leave":
        with _waiting(world, execution, act):
            results = ctx.gather(both, timeout) if how == "gather" else [ctx.first(both, timeout)]
            execution.got[act["name"]] = results


def _update(world, ctx, execution, act):
    def add_one(value):
        world.faults.linger("in a step", 0.01)
        return {"count": (value or {"count": 0})["count"] + 1, "fence": ctx.fence}

    with _calling(world, execution, "write"):
        ctx.facts.update(act["key"], add_one)


def _put(world, ctx, execution, act):
    version = _read_fact(world, ctx, execution, act["name"])
    world.faults.linger("in a step", 0.03)
    with suppress(Conflict), _calling(world, execution, "write"):
        ctx.facts.put("count", {"count": version + 1}, expected_version=version)


def _marker(world, ctx, execution, act):
    def claim():
        return _line_of(ctx.markers.claim("spot", ctx.idempotency_key, ttl=0.3, detach=act["detach"]))

    with _calling(world, execution, "claim", counts_as=0):
        _reading(world, execution, act["name"], claim)


def _expect(world, ctx, execution, act):
    execution.expected = {"count": _read_fact(world, ctx, execution, act["name"])}
    ctx.expect(execution.expected)


def _wait_for_fact(world, ctx, execution, act):
    with _waiting(world, execution, act):
        fact = ctx.wait_for_fact(act["key"], act["after"], act["timeout"], act["name"])
        execution.got[act["name"]] = fact.version


def _decision(world, ctx, execution, act):
    """A run's steps share one decision of each kind, so that several wait for the same."""
    decisions, kind = ctx.decisions, act["kind"]
    name = f"{ctx.run_id} {kind} {act['default']}" + " detached" * act["detach"]
    common = {"timeout": DECISION_TIMEOUT_S, "authorities": ["boss"]}
    with _calling(world, execution, "open"):
        if kind == "vote":
            decisions.vote(name, voters=VOTERS, default=act["default"], **common)
        elif kind == "consensus":
            decisions.consensus(name, members=VOTERS, proposal="yes", **common)
        else:
            options = {"task": "award", "accept_within": 0.4, "default": None, "detach": act["detach"]}
            decisions.auction(name, **options, **common)
    with _waiting(world, execution, act):
        choice = _reading(world, execution, act["name"], lambda: ctx.decision(name, act["timeout"]).choice)
        execution.read = name, choice


_ACTS = {
    "read": _read,
    "checkpoint": _checkpoint,
    "transaction": _transaction,
    "differ": _differ,
    "emit": _emit,
    "throttle": _throttle,
    "sleep": _sleep,
    "signal": _signal,
    "stream": _stream,
    "spend": _spend,
    "ask": _ask,
    "start": _start,
    "send": _send,
    "children": _children,
    "update": _update,
    "put": _put,
    "marker": _marker,
    "expect": _expect,
    "wait for fact": _wait_for_fact,
    "decision": _decision,
}
