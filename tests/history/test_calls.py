"""How explanations, briefs, replays, searches, reports, charts, advice and traces show calls of steps."""

import asyncio
from contextlib import suppress

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from orchestrator import InvalidInput, Permanent, StepFailed, step, workflow
from orchestrator.app.tuning_advice import ClaimHistory
from tests.helpers import drained, eventually
from tests.maintenance import sample_workflows
from tests.maintenance.sample_workflows import Cart, bill, cart, set_aside


def causes(run):
    return [cause.text.partition(" on worker")[0] for cause in run.explain().causes]


@step
def settle(ctx, amount):
    return bill(ctx, amount)


@step(on_failure="escalate")
def print_label(ctx, order: Cart) -> int:
    raise Permanent("no paper")


@step(requires=["absent"])
def unserved(ctx):
    pass


@pytest.mark.parametrize("how", ["call", "gather", "own error"])
@pytest.mark.parametrize("backend", ["sqlite"])
def test_the_causes_lead_through_the_callers_to_the_step_that_failed(app, how):
    @workflow
    def checkout(ctx):
        with suppress(StepFailed):
            bill(ctx, -1)
        set_aside(ctx, "pen")
        try:
            ctx.gather([settle.start(ctx, -2)]) if how == "gather" else settle(ctx, -2)
        except StepFailed:
            if how == "own error":
                raise ValueError("unpaid") from None
            raise

    found = [text for text in causes(drained(app, checkout)) if "waited for" not in text]

    assert found[1:-1] == [
        "Step 'set aside' was undone.",
        "The run's undo began, because workflow 'checkout' had failed.",
        found[3],
        "Attempt 1 of step 'settle' failed permanently",
        "Attempt 1 of step 'bill#2' failed permanently",
        "Beside these, 1 more task met a failure or a lost lease.",
    ]
    assert "of workflow 'checkout'" in found[3]


def test_each_kind_of_wait_is_explained(make_app):
    @step
    def book(ctx):
        pass

    book.compensate(lambda ctx, result: ctx.wait_for("refunded"))

    def undoes(ctx):
        with ctx.scope():
            book(ctx)
            raise ValueError

    async def waits_twice(ctx):
        await asyncio.gather(ctx.await_for("go"), ctx.asleep("nap", 3_600))

    functions = {
        "calls": lambda ctx: ctx.gather([unserved.start(ctx) for _ in range(3)]),
        "selects": lambda ctx: ctx.select("stop", unserved.start(ctx)),
        "undoes": undoes,
        "twice": waits_twice,
    }
    app = make_app(*sample_workflows.SAGAS, entities=[cart])
    for name, function in functions.items():
        app.start(workflow(function, name=name), id=name)
    sample_workflows.populate(app)
    [queued] = [each.id for each in app.runs(saga="cart.add") if each.input == "queued"]

    expected = {
        "calls": [
            "for steps 'unserved', 'unserved#2', 'unserved#3'",
            "The same goes for 2 more of its calls.",
        ],
        "selects": [
            "for signal 'stop' or step 'unserved', with no timeout",
            "Step 'unserved' has been ready",
        ],
        "undoes": ["for a scope to undo 'book'", "The compensation of step 'book' has waited"],
        "twice": ["Workflow 'twice' has waited", "Workflow 'twice' waits for the end of sleep 'nap'"],
        "shopper": ["for signal 'go'", f"run {queued!r} (which waits for the earlier calls of its entity)"],
        queued: ["entity 'cart:ana', which is busy with run 'add held' (which waits for go) and has 1 call"],
        "add later": ["The call of the entity waits for the end of its delay"],
    }
    for name, parts in expected.items():
        waiting = app.get(name).explain().waiting
        assert len(waiting) == len(parts) and all(any(part in line for line in waiting) for part in parts), (
            waiting
        )


@pytest.mark.parametrize("backend", ["sqlite"])
def test_the_critical_path_goes_through_the_calls_that_took_the_time(app, clock):
    @step
    def work(ctx, seconds):
        clock.tick(seconds)

    @step
    def delegate(ctx):
        work(ctx, 4)

    @workflow
    def job(ctx):
        work(ctx, 1)
        ctx.gather([work.start(ctx, 0), work.start(ctx, 2)])
        delegate(ctx)
        ctx.wait_for("go")

    run = drained(app, job)
    clock.tick(8)
    run.signal("go")
    app.drain()

    explanation = run.explain()
    assert [(span.step, span.kind, span.seconds) for span in explanation.critical_path if span.seconds] == [
        ("work", "running", 1),
        ("work#3", "running", 2),
        ("work#4", "running", 4),
        ("job", "waiting", 8),
    ]
    assert explanation.seconds == {"running": 7, "waiting": 8}


def test_a_run_that_has_continued_shows_its_present_tasks_and_keeps_its_past(app):
    @workflow
    def monthly(ctx, month):
        with suppress(StepFailed):
            bill(ctx, -1 if month == 0 else month)
        ctx.publish("month", month)
        if month < 3:
            ctx.continue_as_new(month + 1)
        ctx.wait_for("stop")

    run = drained(app, monthly, 0, id="sub")
    frames = list(run.frames())
    first = next(frame for frame in frames if frame.event.type == "RunContinued")

    assert causes(run)[:-1] == [
        "Run 'sub' is running.",
        "Run 'sub' continued as new. That has happened 3 times.",
    ]
    assert "card declined" in str(run.explain(at=first.event.version - 1))
    assert {span.outcome for span in run.explain().timeline if span.step == "bill"} <= {"completed", ""}
    assert run.replay() == run.status() and run.replay(at=first.event.version - 1).input == 0
    assert first.changes == run.diff(first.event.version - 1, first.event.version) != []
    assert 'input: 3\npublished: {"month":3}\nbill: completed, result 3\n' in run.brief()


def test_a_brief_gives_the_calls_of_one_step_one_line_and_the_latest_results_first(app):
    @workflow
    def batch(ctx):
        ctx.checkpoint("cart", lambda: Cart(items=["pen"]), type=Cart)
        for number in range(-3, 12):
            with suppress(StepFailed):
                bill(ctx, number)
        ctx.wait_for("go")

    lines = drained(app, batch).brief().splitlines()

    assert lines[1:4] == [
        """FAILED step 'bill' with {"amount":-3} and 2 more calls: Permanent: card declined""",
        "OPEN workflow 'batch', waiting",
        "WAITING for go",
    ]
    assert lines[5] == "bill#15: completed, result 11" and lines[-1] == "bill#4: completed, result 0"
    assert lines[-3].endswith("""Workflow 'batch' stored 'cart' = {"items":["pen"],"note":""}.""")


def test_a_search_by_step_finds_all_its_calls_and_a_calls_name_finds_one(app):
    longer = step(lambda ctx: None, name="bill#x")
    drained(app, workflow(lambda ctx: [bill(ctx, 1), longer(ctx), bill(ctx, 2)], name="twice"))

    def completed(step):
        return [event.data["step"] for event in app.events(type="TaskCompleted", step=step)]

    assert (completed(bill), completed("bill#2")) == (["bill", "bill#2"], ["bill#2"])


def test_escalated_calls_are_listed_with_their_arguments_and_resolved_one_by_one(make_app):
    @workflow
    def ship(ctx, turn):
        if not turn:
            set_aside(ctx, "earlier")
            ctx.continue_as_new(1)
        set_aside(ctx, "pen")
        return ctx.gather([print_label.start(ctx, Cart(note=note)) for note in "ab"])

    app = make_app(ship)
    run = drained(app, ship, 0)

    first, second = make_app().escalations(step="print_label")

    assert [each.id for each in app.escalations(step="print_label#2")] == [second.id]
    assert (second.step, second.report["arguments"]) == ("print_label#2", '{"order":{"items":[],"note":"b"}}')
    assert [(each["step"], each["status"]) for each in second.report["not_undone"]] == [
        ("set aside", "completed"),
        ("print_label", "unfinished"),
        ("print_label#2", "unfinished"),
    ]
    assert second.report["not_undone"][0]["arguments"] == '{"item":"pen"}'
    with pytest.raises(InvalidInput, match="result of step 'print_label'"):
        app.escalations()[0].resolve("complete", by="ana", reason="by hand", result="many")
    for number, each in enumerate((first, second)):
        each.resolve("complete", by="ana", reason="by hand", result=number)
    app.drain()
    assert run.result(0) == [0, 1]


@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_chart_has_the_calls_in_order_and_those_that_overlapped_side_by_side(app):
    @workflow
    def order(ctx):
        set_aside(ctx, "pen")
        ctx.gather([unserved.start(ctx), settle.start(ctx, 1)])

    lines = [line.strip() for line in drained(app, order).mermaid().splitlines()]

    assert lines[1:10] == [
        's0["order<br>waiting"]',
        't2["set aside<br>completed"]',
        't3["unserved<br>ready"]',
        't4["settle<br>completed"]',
        't5["bill<br>completed"]',
        "s0 -.-> t2",
        "t2 --> t3",
        "t2 --> t4",
        "t4 -.-> t5",
    ]


@pytest.mark.parametrize("backend", ["sqlite"])
def test_advice_measures_the_calls_and_not_the_functions_that_wait_for_them(app):
    drained(app, workflow(lambda ctx: [bill(ctx, 1), bill(ctx, 2)], name="twice", queue="billing"))

    samples = ClaimHistory(app._runtime, 1_000).samples()

    assert [(each.claim.step, each.lane.queue, each.lane.code.step) for each in samples] == [
        ("bill", "billing", "bill"),
        ("bill#2", "billing", "bill"),
    ]


@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_calls_span_has_its_steps_name_and_is_under_its_caller_on_any_worker(make_app, monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    saga = workflow(lambda ctx: [bill(ctx, 1), settle(ctx, 2), unserved(ctx)], name="order")
    app = make_app(saga)

    drained(app, saga)
    app.close()
    make_app(saga).work(until_idle=True, tags=["absent"])

    eventually(lambda: [each.name for each in exporter.get_finished_spans()].count("workflow order") == 2)
    names = {each.context.span_id: each.name for each in exporter.get_finished_spans()}
    calls = {
        each.attributes["orchestrator.call"]: (each.name, names[each.parent.span_id])
        for each in exporter.get_finished_spans()
        if "orchestrator.call" in each.attributes
    }
    assert calls == {
        "bill": ("step bill", "workflow order"),
        "settle": ("step settle", "workflow order"),
        "bill#2": ("step bill", "step settle"),
        "unserved": ("step unserved", "workflow order"),
    }
