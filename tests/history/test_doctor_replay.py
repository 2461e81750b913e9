"""What `doctor APP` says of open workflows and entities, and that a worker then finds the same."""

import asyncio
import inspect
import json
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from pydantic import BaseModel

from orchestrator import BudgetExceeded, Entity, Permanent, Saga, StepFailed, step, workflow
from orchestrator.app.doctor import examine
from orchestrator.testing import advance
from tests.helpers import drained, write

effects = []


@pytest.fixture(autouse=True)
def _no_earlier_effects():
    effects.clear()


@step
def reserve(ctx, item):
    effects.append(f"reserve {item}")
    return item


@reserve.compensate
def release(ctx, result, item):
    effects.append(f"release {item}")


@step
def notify(ctx, text="hello"):
    effects.append("notify")


@step
def refuse(ctx):
    raise Permanent("no")


def shop(function, **options):
    return workflow(function, name="shop", **{"steps": [reserve, notify], **options})


def findings(app, check="runs"):
    """Also sees that the check has left no event, file or effect."""

    def traces():
        return len(list(app.events())), list(effects), sorted(Path().rglob("*artifacts*/**/*"))

    before = traces()
    found = [each for each in examine(app, with_code=True) if each.check == check]
    assert traces() == before
    return found


def problems(app, check="runs"):
    return [each for each in findings(app, check) if each.status != "ok"]


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if '# here' in line)}"


def original(ctx, item):
    reserve(ctx, item)
    ctx.checkpoint("quote", lambda: effects.append("quote") or 7)
    ctx.wait_for("go")
    return item


def another_step(ctx, item):
    notify(ctx, "x" * 300_000)  # here
    return original(ctx, item)


def other_arguments(ctx, item):
    reserve(ctx, item.upper())  # here


def new_checkpoint(ctx, item):
    reserve(ctx, item)
    ctx.checkpoint("price", lambda: effects.append("price"))  # here


def new_transaction(ctx, item):
    ctx.transaction("row", lambda session: effects.append("row"))  # here


def another_wait(ctx, item):
    reserve(ctx, item)
    ctx.checkpoint("quote", lambda: 7)
    ctx.sleep(5)  # here


def returns_early(ctx, item):  # here
    reserve(ctx, item)


def raises(ctx, item):
    raise KeyError(item)  # here


async def awaits_another_step(ctx, item):
    await notify.acall(ctx)  # here


@pytest.mark.parametrize(
    ("new", "recorded", "instead"),
    [
        (another_step, """a call of step 'reserve' with {"item": "pen"}""", "has a call of step 'notify'"),
        (other_arguments, """step 'reserve' with {"item": "pen"}""", '{"item": "PEN"}'),
        (new_checkpoint, "the checkpoint 'quote'", "has the checkpoint 'price'"),
        (new_transaction, "step 'reserve'", "has the checkpoint 'row'"),
        (another_wait, "the signal 'go'", "has the sleep"),
        (returns_early, "the checkpoint 'quote'", "returns without it"),
        (raises, "step 'reserve'", "raises KeyError"),
        (awaits_another_step, "step 'reserve'", "has a call of step 'notify'"),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
@pytest.mark.parametrize("backend", ["sqlite"])
def test_runs_that_would_diverge_share_a_finding_with_both_sides_and_the_line(
    make_app, new, recorded, instead
):
    old, saga = make_app(), shop(original)
    runs = [drained(old, saga, item, id=item) for item in ("ink", "pen")]
    app = make_app(shop(new))

    [found] = problems(app)

    assert (found.status, sorted(found.runs)) == ("fault", ["ink", "pen"])
    record, _, code = found.detail.partition(", but this code ")
    assert f"would diverge at {marked_line(new)}." in record
    assert recorded in record and instead in code
    runs[0].signal("go")
    app.drain()
    assert runs[0].status().status == "escalated"


def test_a_guarded_change_passes_and_the_run_finishes(make_app):
    def guarded(ctx, item):
        if ctx.changed("greet"):
            notify(ctx)
        return original(ctx, item)

    run, app = drained(make_app(), shop(original), "ink"), make_app(shop(guarded))

    [found] = findings(app)

    assert found.status == "ok" and "follows the records of 1 workflow" in found.detail
    run.signal("go")
    app.drain()
    assert run.result(0) == "ink" and "notify" not in effects


@pytest.mark.parametrize(
    "next_effect",
    [
        lambda ctx, app: notify(ctx, "x" * 300_000),
        lambda ctx, app: [notify.start(ctx), notify.start(ctx)],
        lambda ctx, app: ctx.checkpoint("next", lambda: effects.append("next")),
        lambda ctx, app: ctx.transaction("next", lambda session: effects.append("next")),
        lambda ctx, app: ctx.facts.put("stock", 1, expected_version=0),
        lambda ctx, app: ctx.markers.claim("dock", "ana", ttl=5),
        lambda ctx, app: ctx.publish("stage", 1),
        lambda ctx, app: ctx.spawn("child", "shop", "pen"),
        lambda ctx, app: app.start("shop", "pen"),
        lambda ctx, app: app.get(ctx.run_id).cancel(),
        lambda ctx, app: app.facts.put("stock", 1, expected_version=0),
        lambda ctx, app: ctx.continue_as_new("pen"),
        lambda ctx, app: "x" * 300_000,
    ],
)
@pytest.mark.parametrize("backend", ["sqlite"])
def test_the_replay_stops_where_the_record_ends(make_app, next_effect):
    drained(make_app(), shop(original), "ink").signal("go")
    app = make_app(shop(lambda ctx, item: original(ctx, item) and next_effect(ctx, app)))

    assert problems(app) == []


def test_unchanged_code_follows_records_of_every_kind(make_app):
    cart = Entity("cart", state=dict)

    @cart.handler
    def add(ctx, state, item):
        state[reserve(ctx, item)] = len(state)
        if item == "held":
            ctx.wait_for("go")

    @workflow
    def busy(ctx, turn):
        if not turn:
            reserve(ctx, "first")
            ctx.continue_as_new(1)
        ctx.throttle("api", "1000/s")
        reserve(ctx, str(ctx.uuid()))
        with suppress(StepFailed), ctx.scope():
            reserve(ctx, "scoped")
            refuse(ctx)
        ctx.set_labels(stage="late")
        ctx.facts.put("stock", ctx.now().year, expected_version=0)
        app.start(leaf, id="apart")
        ctx.entity(cart, "ana").call(add, ctx.call(leaf))
        ctx.select("stop", reserve.start(ctx, "raced"))
        ctx.commit()
        ctx.select("go", "stop", timeout=3_600)

    @workflow
    async def concurrent(ctx):
        async def after_a_pause():
            await asyncio.sleep(0.02)
            return await reserve.acall(ctx, "late")

        await asyncio.gather(reserve.acall(ctx, "a"), reserve.acall(ctx, "b"))
        await asyncio.gather(ctx.await_for("go"), ctx.asleep(3_600), after_a_pause())

    leaf = workflow(lambda ctx: reserve(ctx, "leaf"), name="leaf")
    app = make_app(busy, concurrent, leaf, entities=[cart])
    runs = [app.start(busy, 0), app.start(concurrent)]
    app.drain()
    runs += [app.entity(cart, "ana").send(add, item) for item in ("held", "queued")]
    app.drain()

    assert [run.status().status for run in runs] == ["running"] * 4
    assert [each.detail for each in findings(app)] == [
        "This code can finish every open run (4). It follows the records of 3 workflows."
    ]


def test_a_graphs_step_is_not_executed_but_its_calls_are_checked(make_app):
    def graph(called):
        saga = Saga("graph")
        saga.step(lambda ctx: [effects.append("own"), called(ctx, "ink"), ctx.wait_for("go")], name="only")
        return saga

    drained(make_app(), graph(reserve))

    assert problems(make_app(graph(reserve))) == []
    [found] = problems(make_app(graph(step(lambda ctx, item: item, name="reserve"))))
    assert "it lacks the compensation of step 'reserve' of saga 'graph'" in found.detail


def release_of(name="hold", argument=str, result=str, undo=True, commits=False):
    def body(ctx, item: argument) -> result:
        return item

    called = step(body, name=name)
    if undo:
        called.compensate(lambda ctx, result, item: None)
    child = workflow(lambda ctx: called(ctx, "ink"), name="child")
    return child, workflow(
        lambda ctx: [ctx.call(child), commits and ctx.commit(), ctx.wait_for("go")], name="top"
    )


@pytest.mark.parametrize(
    ("before", "after", "problem"),
    [
        ({}, {"undo": False}, "it lacks the compensation of step 'hold' of saga 'child'"),
        ({}, {"argument": int}, "The argument 'item' of step 'hold'"),
        ({}, {"result": int}, "stored result of step 'hold'"),
        ({"undo": False}, {}, "step 'hold' now has a compensation"),
        ({"commits": True}, {"commits": True, "undo": False}, None),
    ],
)
@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_call_that_may_still_be_undone_needs_its_step(make_app, before, after, problem):
    sagas = release_of(**before)
    drained(make_app(*sagas), sagas[1])

    found = problems(make_app(*release_of(**after)))

    assert [problem in each.detail for each in found] == ([True] if problem else [])


def test_the_command_names_a_step_that_was_renamed_before_its_call_ran(app, cli, url):
    pack = step(lambda ctx: None, name="pack", requires=["crane"])
    drained(app, workflow(lambda ctx: pack(ctx), name="shop"), id="one")
    source = """
        from orchestrator import step, workflow

        @step
        def ship(ctx):
            pass

        @workflow
        def shop(ctx):
            ship(ctx)
    """

    code, out, _ = cli("doctor", write("new.py", source), "--db", url, "--json")

    lacks, diverges = (each["detail"] for each in json.loads(out)["checks"] if each["runs"])
    assert (code, lacks) == (
        1,
        "This code could not finish one: it lacks step 'pack' of saga 'shop', version 1.",
    )
    assert "new.py:10. The record of one has a call of step 'pack' next, but this code has a call" in diverges


def test_the_hook_of_an_ended_run_needs_the_step_that_it_is_calling(make_app):
    def release(called):
        saga = workflow(lambda ctx: None, name="shop")
        saga.on_end(lambda ctx, status: called(ctx))
        return saga

    # With two steps of one name, the process has no step that it could take in the place of the missing one.
    old, _twin = (step(lambda ctx: None, name="report", requires=["printer"]) for _ in range(2))
    drained(make_app(), release(old))

    assert problems(make_app(release(old))) == []
    [found] = problems(make_app(release(notify)))
    assert "it lacks step 'report'" in found.detail


def test_a_checkpoint_that_no_longer_fits_its_type_is_found(make_app):
    def retyped(ctx, item):
        reserve(ctx, item)
        ctx.checkpoint("quote", list, type=list[str])  # here

    drained(make_app(), shop(original), "ink")

    [found] = problems(make_app(shop(retyped)))

    assert "stored value of checkpoint 'quote'" in found.detail and marked_line(retyped) in found.detail


def test_entities_need_their_handlers_and_a_type_that_fits(make_app):
    class Old(BaseModel):
        total: str = ""

    class New(BaseModel):
        total: int = 0

    def put(ctx, state, total):
        state.total = total

    (old := Entity("cart", state=Old)).handler(put)
    app = make_app(entities=[old])
    for key, total in ("ana", "many"), ("bo", "many"), ("cy", "3"):
        app.entity(old, key).send("put", total)
    app.drain()
    app.entity(old, "cy").send("put", "4", id="queued")
    new = make_app(entities=[Entity("cart", state=New)])

    assert [each.detail for each in findings(app, "entities")] == [
        "This code can read every stored state (3)."
    ]
    [states], [handlers] = problems(new, "entities"), problems(new)
    assert "could not call 'cart' for ana, bo: " in states.detail and "total" in states.detail
    assert "finish queued: it has no version 1 of handler 'put' of entity 'cart'." in handlers.detail


@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_function_that_hangs_is_given_up_once(make_app, monkeypatch):
    monkeypatch.setattr("orchestrator.app.replay_check.TIMEOUT_S", 0.05)
    old, saga, is_over, entered = make_app(), shop(original), threading.Event(), []
    for item in ("ink", "pen"):
        drained(old, saga, item)

    [found] = problems(make_app(shop(lambda ctx, item: [entered.append(item), is_over.wait()])))
    is_over.set()

    assert (found.status, len(found.runs)) == ("warning", 2) and len(entered) <= 1
    assert "had not reached the end of its record" in found.detail


@pytest.mark.parametrize("backend", ["sqlite"])
def test_asyncio_timers_are_replayed_from_the_record(make_app):
    async def timed(ctx):
        await asyncio.sleep(3_600)
        with suppress(TimeoutError):
            async with asyncio.timeout(3_600):
                await ctx.await_for("paid")
        await notify.acall(ctx)
        await ctx.await_for("go")

    async def changed(ctx):
        await asyncio.sleep(3_600)
        with suppress(TimeoutError):
            async with asyncio.timeout(3_600):
                await ctx.await_for("paid")
        await reserve.acall(ctx, "ink")  # here

    async def untimed(ctx):
        await ctx.await_for("paid")

    app = make_app(shop(timed))
    app.start("shop")
    # The run is first in the sleep, then inside the timeout, and then past it.
    for seconds in (1, 3_600, 3_600):
        advance(app, seconds)
        [found] = findings(app)
        assert found.status == "ok" and "follows the records of 1 workflow" in found.detail

    [found] = problems(make_app(shop(changed)))
    assert effects == ["notify"] and marked_line(changed) in found.detail
    [found] = problems(make_app(shop(untimed)))
    assert "the sleep 'asyncio timer 1' next" in found.detail


@pytest.mark.parametrize("backend", ["sqlite"])
def test_the_lifespan_is_not_entered(make_app):
    @contextmanager
    def lifespan():
        effects.append("connect")
        yield "ink"

    app = make_app(shop(lambda ctx: original(ctx, ctx.deps)), lifespan=lifespan)
    drained(app, "shop")

    [found] = problems(app)

    assert found.status == "warning" and "ctx.deps" in found.detail


def talk(ctx, item, words="let me see", question="Ship it?"):
    def answer():
        ctx.stream().write("thinking")
        ctx.spend("tokens", 5)

    for word in words.split():
        ctx.stream().write(word)
        ctx.spend("words", 1)
    ctx.checkpoint("answer", answer)
    with suppress(BudgetExceeded):
        ctx.spend("tokens", 100, upfront=True)
        notify(ctx)
    ctx.stream().write(reserve(ctx, item))
    ctx.ask("Is it in stock?")
    ctx.ask(question, subject=item)  # here
    ctx.stream().write("done")


async def talk_awaiting(ctx, item):
    ctx.stream().write("hello")
    await asyncio.sleep(0)
    await ctx.aspend("tokens", 1)
    await asyncio.gather(ctx.aask("Is it in stock?"), reserve.acall(ctx, item))
    ctx.stream().write("again")
    await ctx.aask("Ship it?")


def at_the_second_question(app, function):
    run = app.start(shop(function), "ink", budget={"tokens": 10})
    app.drain()
    app.questions()[0].answer(True, by="ana")
    app.drain()
    return run


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (talk, talk),
        (talk_awaiting, talk_awaiting),
        (talk, lambda ctx, item: talk(ctx, item, "other words that cost more")),
    ],
)
@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_replay_passes_over_chunks_and_spending_and_writes_neither(make_app, old, new):
    run, app = at_the_second_question(make_app(), old), make_app(shop(new))

    [found] = findings(app)

    assert found.status == "ok" and "follows the records of 1 workflow" in found.detail
    app.questions()[0].answer(True, by="ana")
    assert problems(app) == []
    app.drain()
    assert run.status().status == "completed"


@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_changed_question_is_found_while_it_is_open(make_app):
    run = at_the_second_question(make_app(), talk)
    app = make_app(shop(lambda ctx, item: talk(ctx, item, question="Burn it?")))

    [found] = problems(app)

    assert found.status == "fault" and marked_line(talk) in found.detail and "Burn it?" in found.detail
    app.questions()[0].answer(True, by="ana")
    app.drain()
    assert run.status().status == "escalated"
