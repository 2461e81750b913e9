"""Every event type has a description, which works on an event that the engine has really written."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal, get_args, get_origin

import pytest
from freezegun import freeze_time

from orchestrator import Breaker, Debounce, Entity, LeaseLost, Orchestrator, Retry, Saga, workflow
from orchestrator.events.decoding import EVENT_TYPES
from orchestrator.events.descriptions import EventDetails, describe, describe_event
from orchestrator.events.types import Payload
from orchestrator.rules.claims import MoveTimeout
from tests.conformance.booking import Booking
from tests.fuzz import exports
from tests.helpers import ROOT, declined, drained, one_step
from tests.maintenance import sample_agents
from tests.rules.spec import Given, step

DETAILS = EventDetails("run:one", "ana", max_value_chars=50)


def escalations_and_children(app, clock):
    child = one_step(lambda ctx: 1, name="child")
    pivot = one_step(lambda ctx: 1, name="pivot", pivot=True)
    slow = one_step(lambda ctx: ctx.wait_for("never"), name="slow")

    def spawn(ctx):
        first = ctx.spawn("first", child)
        ctx.first([ctx.spawn("second", child, after=[first]), ctx.spawn("slow", slow)])

    for name, function in {"undone": spawn, "bound": lambda ctx: ctx.call("pay", pivot)}.items():
        parent = one_step(function, name=name)
        parent.step(declined)
        drained(app, parent)
    app.escalations()[0].resolve("abandon", by="ana", reason="it is hopeless")
    drained(app, one_step(declined, name="optional", on_failure="skip"))


def late_result_of_a_child(app, clock):
    child = Saga("child")
    child.remote("step", queue="agents", compensate=True, retry=Retry(1))
    drained(app, one_step(lambda ctx: ctx.call("child", child)))
    late = app.claim("agents", worker="ana")
    clock.tick(31)
    app.claim("agents", worker="ben").complete()
    with suppress(LeaseLost):
        late.complete()
    app.drain()


def breaker(app, clock):
    saga = one_step(lambda ctx: 1 / ctx.input, retry=Retry(1), breaker=Breaker("bank", 2, recovery_timeout=5))
    for divisor in (0, 0):
        drained(app, saga, divisor)
    clock.tick(6)
    drained(app, saga, 1)


def workers(app, clock):
    app.enqueue("task", queue="agents")
    app.enqueue("delayed", queue="agents", delay=1)
    app.claim("agents", worker="ana").release()
    clock.tick(60)
    app.claim("agents", worker="ben")
    app.claim("agents", worker="ana")
    with app.worker():
        pass
    routed = Saga("routed")
    routed.remote("step", queue="agents", affinity=lambda ctx: "ana")
    drained(app, routed)


def decisions(app, clock):
    app.decisions.auction("unwanted", timeout=1, rounds=2)
    app.decisions.vote("silent", voters=["ana"], timeout=1, default="escalate")
    plan = app.decisions.consensus("plan", members=["ana", "ben", "cy"], proposal=1, timeout=1)
    plan.propose("ben", 2)
    vote = app.decisions.vote("vote", voters=["ana"], timeout=60, default="no", authorities=["cy"])
    vote.override("cy", "go", reason="I know better")
    drained(app, one_step(lambda ctx: ctx.decision("vote"), name="reader"))
    auction = app.decisions.auction("load", timeout=5, bidders=["ana", "ben"], task="haul", queue="agents")
    auction.bid("ana", 1)
    auction.bid("ben", 2)
    auction.decline("ana")
    app.claim("agents", worker="ben").complete()
    opener = one_step(lambda ctx: ctx.decisions.auction("spare", timeout=60) and None, name="opener")
    opener.step(declined)
    drained(app, opener)
    clock.tick(2)
    app.drain()
    app.escalations()[0].resolve("abandon", by="ana", reason="nobody voted")


def registers(app, clock):
    app.schedule("often", one_step(lambda ctx: 1), cron="* * * * *")
    app.markers.claim("dock", "ana", ttl=1)
    app.markers.claim("gate", "ana", ttl=600)
    app.markers.release("gate", "ana")
    clock.tick(61)
    app.drain()
    app.markers.claim("dock", "ben")
    app.unschedule("often")
    app.pause("default")
    app.resume("default")
    app.tokens.create("robot", ["read"])
    app.tokens.revoke("robot")
    app.tokens.create("temporary", ["read"], expires=3_600)
    app.tokens.create("lasting", ["read"], expires=datetime(9998, 12, 31, tzinfo=UTC))
    app.remove_trigger("waiter")


def workflows_and_entities(app, clock):
    shop, counter = Booking(), Entity("counter", state=dict)

    @counter.handler
    def count(ctx, state, other):
        state["count"] = other and ctx.entity(counter, other).call(count)

    @workflow
    def months(ctx, month):
        ctx.set_labels(month=month)
        ctx.publish("month", month)
        ctx.commit()
        return month and ctx.continue_as_new(month - 1)

    for month in (0, 1):
        run = app.start(months, month, debounce=Debounce("plan", 1))
    run.signal("unread")
    app.entity(counter, "a").send(count, "b", delay=1)
    clock.tick(2)
    app.drain()
    app.run(workflow(lambda ctx: ctx.first([shop.hold.start(ctx), shop.book.start(ctx, "a")]), name="race"))


def agents(app, clock):
    sample_agents.populate(app)
    drained(app, sample_agents.council, 60)
    lonely = one_step(lambda ctx: ctx.ask("Anyone?", timeout=60), name="lonely")
    parent = one_step(lambda ctx: ctx.call("child", lonely), name="listener")
    parent.on_question(lambda ctx, question: None)
    drained(app, parent)
    clock.tick(61)
    app.drain()


SCENES = (
    *(escalations_and_children, late_result_of_a_child, breaker, workers, decisions, registers),
    *(workflows_and_entities, agents),
)


@pytest.fixture(scope="module")
def logged(tmp_path_factory):
    """The events of several databases, which together hold every event type."""
    found = []

    def collect(scene, *arguments):
        path = tmp_path_factory.mktemp("log") / "log.db"
        with Orchestrator(str(path), facts={"price": int}, **exports.SETTINGS) as app:
            scene(app, *arguments)
            found.extend(app.events(limit=10_000, archived=True))

    for scene in (*exports.SCENES.values(), *SCENES):
        with freeze_time("2026-03-01 09:00:00Z") as clock:
            collect(scene, clock)
    collect(lambda app: app.import_(ROOT / "events" / "format-2" / "export.jsonl"))
    return found


def timeout_moved():
    """Only a blocked event loop leads to this event, so it is taken from the rules and not from a log."""
    run = Given(step("a", timeout=5))
    run.send(MoveTimeout(*run.claim("a"), 2))
    event, _ = run.history[-1]
    return event


def test_every_event_type_is_described(logged):
    """If a new type is missing, make one of the scenes above write an event of that type."""
    described = {"Emitted" if event.emitted else event.type for event in logged if str(describe_event(event))}
    if str(describe(moved := timeout_moved(), DETAILS)):
        described.add(type(moved).__name__)

    assert sorted(EVENT_TYPES.keys() - described) == []


@pytest.mark.parametrize("scene", SCENES)
def test_an_export_with_these_event_types_can_be_imported(scene):
    with Orchestrator("source.db", **exports.SETTINGS) as source, Orchestrator("target.db") as target:
        with freeze_time("2026-03-01 09:00:00Z") as clock:
            scene(source, clock)
        source.export("log.jsonl")

        target.import_("log.jsonl")

        assert target.events(limit=10_000) == source.events(limit=10_000)


def test_every_value_of_a_flag_or_an_enumeration_is_described(logged):
    samples = {event.type: event.data for event in logged if not event.emitted and event.hash}

    for name, data in samples.items():
        for field, info in EVENT_TYPES[name].model_fields.items():
            values = get_args(info.annotation) if get_origin(info.annotation) is Literal else ()
            for value in (True, False) if info.annotation is bool else values:
                sentence = str(describe(EVENT_TYPES[name](**data | {field: value}), DETAILS))
                assert sentence.endswith(".") and "None" not in sentence.replace("child run None", "")


def test_chunks_questions_and_spending_are_put_into_words(logged):
    sentences = {str(describe_event(event, max_value_chars=50)) for event in logged}

    assert sentences >= {
        """Step 'draft' wrote 1 chunk to stream 'output': ["no "].""",
        "Step 'draft' had 1 chunk retracted from stream 'output'.",
        "Step 'draft' spent 10 tokens.",
        "Step 'editor' asked a question: What is the fee?",
    }


def test_a_type_without_a_description_is_refused():
    class RunPaused(Payload):
        pass

    with pytest.raises(NotImplementedError, match="RunPaused has no description"):
        describe(RunPaused(), DETAILS)


def test_a_users_value_is_shown_only_on_request_and_a_bid_stays_sealed(logged):
    written = next(event for event in logged if event.type == "FactWritten")
    bids = [describe_event(event, max_value_chars=50) for event in logged if event.type == "BidEntered"]

    assert describe_event(written).what == "wrote fact 'stock/ink'"
    assert describe_event(written, max_value_chars=50).what == "wrote fact 'stock/ink' = 3"
    assert {bid.what for bid in bids} == {"makes a sealed bid"}
