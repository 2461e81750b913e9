"""What an external agent records under its claim: checkpoints, chunks, questions, spending and the rest."""

import asyncio

import pytest

from orchestrator import (
    BudgetExceeded,
    InvalidInput,
    LeaseLost,
    LimitExceeded,
    Refused,
    Retry,
    Saga,
    workflow,
)
from orchestrator.app import claim_transactions
from orchestrator.rules import chunks as chunk_rules
from orchestrator.testing import advance
from tests.helpers import PATIENCE_S, agrees_with_its_log, one_step, types


def remote(attempts=3, name="review", **options):
    saga = Saga(name)
    saga.remote("work", retry=Retry(max_attempts=attempts, initial_delay=0), **options)
    return saga


@pytest.fixture
def start(app):
    """Starts a run of one remote step, and checks at the end that its state and its log agree."""
    runs = []

    def begin(attempts=3, budget=None, **options):
        runs.append(app.start(remote(attempts, f"review-{len(runs)}", **options), budget=budget))
        return runs[-1]

    yield begin
    for run in runs:
        agrees_with_its_log(run)
    assert app.verify().ok


def streamed(run, name="output"):
    held = []
    for chunk in run.stream(name, timeout=PATIENCE_S):
        held[len(held) - chunk.retracted :] = [chunk.value]
    return held


def test_later_claims_and_the_compensation_get_the_checkpoints(app, start):
    start(compensate=True)
    first = app.claim(worker="ann")
    assert first.checkpoints == {}
    for _ in range(2):
        assert first.checkpoint("flight", {"seat": 1}) == {"seat": 1}
    with pytest.raises(Refused, match="Use a new name"):
        first.checkpoint("flight", {"seat": True})
    assert first.checkpoints == {"flight": {"seat": 1}}
    first.fail("no hotel")

    second = app.claim(worker="bob")
    assert second.checkpoints == {"flight": {"seat": 1}}
    assert second.checkpoint("flight", {"seat": 2}) == {"seat": 1}
    second.checkpoint("hotel", None)
    second.fail("no car", permanent=True)

    undo = app.claim(worker="cy")
    assert (undo.compensation, undo.checkpoints) == (True, {"flight": {"seat": 1}, "hotel": None})
    undo.checkpoint("refunded", 1)
    undo.retry_after(0)
    assert [*app.claim(worker="cy").checkpoints] == ["flight", "hotel", "refunded"]


def test_a_checkpoint_that_comes_too_late_is_still_undone(app, start):
    run = start(attempts=1, compensate=True)
    slow = app.claim(worker="slow")
    advance(app, 31)
    app.claim(worker="other").complete()
    assert run.status().status == "compensated"

    with pytest.raises(LeaseLost):
        slow.checkpoint("flight", 7)

    assert app.claim(worker="other").checkpoints == {"flight": 7}


def test_a_checkpoint_is_progress_but_not_for_ever(app, start, monkeypatch):
    monkeypatch.setattr(claim_transactions, "MAX_ATTEMPTS_WITH_PROGRESS", 4)
    run, attempts = start(attempts=2), []
    while claim := app.claim(worker="ann"):
        claim.checkpoint(f"try {claim.attempt}", 1)
        claim.fail("again")
        attempts.append(claim.attempt)

    assert (attempts, run.status().status) == ([1, 2, 3, 4, 5], "compensated")


@pytest.mark.parametrize("ending", ["fail", "expire", "retry_after", "release"])
def test_chunks_since_the_last_checkpoint_are_retracted(app, start, ending):
    run, first = start(), app.claim(worker="ann")
    first.stream().write("Hello.")
    first.checkpoint("greeted", True)
    first.stream().write_many(["Yes", " your"])
    if ending == "expire":
        advance(app, 31)
    else:
        for _ in range(2):
            getattr(first, ending)(*{"fail": ["broke"], "retry_after": [0]}.get(ending, []))

    second = app.claim(worker="bob")
    assert second.attempt == (2 if ending in ("fail", "expire") else 1)
    with pytest.raises(LeaseLost):
        first.stream().write(" refund")
    assert second.stream().write("No.", offset=0) == 1
    second.complete()
    assert streamed(run) == ["Hello.", "No."]


def test_an_offset_tells_a_repeat_from_an_equal_chunk(app, start):
    run, claim = start(), app.claim(worker="ann")
    out = claim.stream()
    assert [out.write("a", offset=0), out.write("a", offset=0), out.write("a")] == [1, 1, 2]
    assert out.write_many(["a", "b"], offset=1) == 3
    assert claim.stream("notes").write({"n": 1}, offset=0) == 1
    for offset, advice in (0, "new chunk is 3"), (4, "from offset 3 first"):
        with pytest.raises(Refused, match=advice):
            out.write("c", offset=offset)
    claim.complete()

    assert (streamed(run), streamed(run, "notes")) == (["a", "a", "b"], [{"n": 1}])


def test_a_stream_past_its_limit_fails_the_task(app, start, monkeypatch):
    monkeypatch.setattr(chunk_rules, "MAX_STREAM_CHUNKS", 2)
    run = start()
    with pytest.raises(LimitExceeded, match="The task has failed"):
        app.claim(worker="ann").stream().write_many([1, 2, 3])
    assert (run.status().status, run.status().error.type) == ("compensated", "LimitExceeded")


def test_a_task_comes_back_with_its_answers_and_uses_no_attempt(app, make_app, start):
    run, first = start(attempts=1), app.claim(worker="ann")
    schema = {"$ref": "#/$defs/cents", "$defs": {"cents": {"type": "integer"}}}
    [asked] = {first.ask("How much?", subject={"order": 7}, schema=schema, approvers=["ana"]) for _ in "12"}
    for late in (lambda: first.ask("Another?"), lambda: first.retry_after(1), first.release, first.heartbeat):
        with pytest.raises(LeaseLost):
            late()
    assert app.claim(worker="bob") is None
    [question] = app.questions()
    assert (question.id, question.subject) == (asked, {"order": 7})
    with pytest.raises(InvalidInput, match="stays open"):
        question.answer("all", by="ana")
    question.answer(40, by="ana", reason="fair")

    second = make_app().claim(worker="bob")
    assert first.ask("How much?", subject={"order": 7}, schema=schema, approvers=["ana"]) == asked
    second.ask("Sure?", timeout=60)
    advance(app, 61)
    third = app.claim(worker="cy")

    assert [(each.question, each.value, each.by, each.reason, each.timed_out) for each in third.answers] == [
        ("How much?", 40, "ana", "fair", False),
        ("Sure?", None, None, "", True),
    ]
    assert (third.answers[0].question_id, third.answers[0].subject) == (asked, {"order": 7})
    assert (third.attempt, third.checkpoints, list(map(bool, third.answers))) == (1, {}, [True, False])
    third.complete()
    assert types(run).count("WaitStarted") == 2


def test_nobody_is_asked_once_the_run_is_being_undone(app, start):
    run, claim = start(), app.claim(worker="ann")
    run.cancel()
    with pytest.raises(LeaseLost, match="being undone"):
        claim.ask("Go on?")
    assert (run.status().status, "WaitStarted" in types(run)) == ("cancelled", False)


def test_bad_input_is_refused_and_the_claim_is_kept(app, start):
    run, claim = start(), app.claim(worker="ann")
    nowhere = [
        {"$ref": "#/$defs/missing"},
        {"properties": {"a": {"items": {"$ref": "other.json"}}}},
        {"$dynamicRef": "#missing"},
        {"$ref": "#"},
        {"$ref": "#/title", "title": "text"},
        {"$ref": "#/allOf/x", "allOf": [True]},
        {"$ref": "#/x", "x": {"$ref": "#/y"}},
        {"$defs": {"a": {"anyOf": [{"$ref": "#/$defs/a"}]}}},
    ]
    for schema in nowhere:
        with pytest.raises(InvalidInput, match="leads nowhere"):
            claim.ask("Which?", schema=schema)
    for call, cause in [
        (lambda: claim.ask("Which?", schema={"type": "text"}), "not a valid JSON Schema"),
        (lambda: claim.ask("Which?", schema=bool), "schema"),
        (lambda: claim.ask(" "), "empty"),
        (lambda: claim.ask("Which?", timeout=-1), "timeout"),
        (lambda: claim.checkpoint("", 1), "name is empty"),
        (lambda: claim.checkpoint("a", object()), "checkpoint 'a'"),
        (lambda: claim.stream("a\0"), "NUL"),
        (lambda: claim.stream().write_many("text"), "must be a list"),
        (lambda: claim.stream().write("a", offset=-1), "offset"),
        (lambda: claim.stream().write("a" * 2**21), "Split it"),
        (lambda: claim.spend("tokens", -1), "from 0 to"),
        (lambda: claim.spend(None, 1), "must be text"),
        (lambda: claim.spend("tokens", 1, id=7), "must be text"),
        (lambda: claim.retry_after("soon"), "HTTP date"),
        (lambda: claim.retry_after(1, "all"), "scope"),
        (lambda: claim.peers(7), "tag"),
    ]:
        with pytest.raises((InvalidInput, LimitExceeded), match=cause):
            call()

    assert types(run)[-1] == "TaskClaimed"
    claim.ask("Which?", schema={"properties": {"parts": {"items": {"$ref": "#"}}}, "type": "object"})
    app.questions()[0].answer({"parts": [{}]}, by="ana")


def test_spending_counts_once_for_each_id_even_after_the_claim_is_lost(app, start):
    run, first = start(), app.claim(worker="ann")
    for id in (None, None, "call-1", "call-1"):
        first.spend("tokens", 10, id=id)
    first.spend("usd", 0.5, id="call-1")
    assert run.status().spent == {"tokens": 30, "usd": 0.5}
    advance(app, 31)

    second = app.claim(worker="bob")
    second.spend("tokens", 10, id="call-1")
    for id in ("call-1", "call-2", "call-2"):
        with pytest.raises(LeaseLost, match="has been counted"):
            first.spend("tokens", 10, id=id)
    with pytest.raises(LeaseLost):
        first.spend("tokens", 10, upfront=True)
    second.complete()
    with pytest.raises(LeaseLost, match="has been counted"):
        second.spend("tokens", 1)
    assert run.status().spent == {"tokens": 51, "usd": 0.5}

    app.compact(older_than=0, archive="archive")
    with pytest.raises(LeaseLost, match="archived"):
        first.spend("tokens", 10, id="call-1")


@pytest.mark.parametrize("ending", ["fail", "retry_after", "release"])
def test_a_task_past_its_budget_does_not_come_back(app, start, ending):
    run, claim = start(budget={"tokens": 100}), app.claim(worker="ann")
    for _ in range(2):
        with pytest.raises(BudgetExceeded) as raised:
            claim.spend("tokens", 120, id="a")
    assert (raised.value.spent, raised.value.budget) == (120, 100)
    claim.spend("requests", 1)

    if ending == "fail":
        claim.fail("out of tokens")
    else:
        with pytest.raises(BudgetExceeded, match="The task has failed"):
            claim.release() if ending == "release" else claim.retry_after(0)

    status = run.status()
    assert (status.status, status.error.type) == ("compensated", "BudgetExceeded")
    assert status.spent == {"tokens": 120, "requests": 1}


def test_a_task_past_its_budget_is_not_retried_when_its_agent_dies(app, start):
    run, claim = start(budget={"tokens": 100}, on_failure="escalate"), app.claim(worker="ann")
    claim.spend("tokens", 60)
    advance(app, 31)
    with pytest.raises(BudgetExceeded):
        app.claim(worker="ann").spend("tokens", 60)
    advance(app, 31)
    other = start()

    assert app.claim(worker="bob").run_id == other.id
    assert (run.status().status, run.status().error.type) == ("escalated", "BudgetExceeded")
    app.escalations()[0].resolve("retry", by="ana", reason="It needs no more tokens.")
    assert app.claim(worker="bob").run_id == run.id


def test_an_agent_can_go_on_within_its_budget_or_finish_past_it(app, start):
    run, first = start(budget={"tokens": 100}), app.claim(worker="ann")
    with pytest.raises(BudgetExceeded):
        first.spend("tokens", 500, upfront=True)
    first.spend("tokens", 50, upfront=True)
    first.fail("the provider is down")

    second = app.claim(worker="ann")
    with pytest.raises(BudgetExceeded):
        second.spend("tokens", 60)
    second.complete("half")
    assert (run.result(), run.status().spent) == ("half", {"tokens": 110})


def test_retry_after_can_hold_back_the_queue(app, start):
    run, claim = start(attempts=1), app.claim(worker="ann")
    start()
    claim.retry_after("60", scope="queue")
    assert app.claim(worker="ann") is None
    advance(app, 61)
    assert {(each.run_id == run.id, each.attempt) for each in (app.claim(worker=n) for n in "ab")} == {
        (True, 1),
        (False, 1),
    }


def test_markers_and_auctions_end_when_the_task_is_undone(app, start):
    run, claim = start(compensate=True), app.claim(worker="ann", lease=600)
    assert claim.markers.claim("order-7", "ann", ttl=1).winner == "ann"
    claim.markers.claim("kept", "ann", ttl=600, detach=True)
    for _ in range(2):
        claim.decisions.auction("carrier", timeout=600)
    claim.decisions.auction("detached", timeout=600, detach=True)
    claim.decisions.vote("ship", voters=["ann", "bob"], timeout=600, default="no").cast("ann", "yes")
    claim.decisions.consensus("plan", members=["ann"], proposal="a", timeout=600).cast("ann", True)
    advance(app, 5)
    assert app.markers.get("order-7").claims[0].held_by == run.id

    run.cancel()
    with pytest.raises(LeaseLost, match="nothing new"):
        claim.markers.claim("more", "ann")
    claim.fail("stopped")
    assert app.markers.get("order-7").winner == "ann"
    app.claim(worker="bob").complete()

    assert [each.key for each in app.markers.list()] == ["kept"]
    states = {each.id: each.state for each in app.decisions.list()}
    assert states == {"carrier": "withdrawn", "detached": "open", "plan": "decided", "ship": "open"}
    for late in (
        lambda: claim.decisions.auction("late", timeout=1),
        lambda: claim.markers.release("kept", "ann"),
    ):
        with pytest.raises(LeaseLost):
            late()


def test_peers_are_the_live_ones_with_the_tag(app, start):
    app.claim("other", worker="gone", lease=1, tags=["gpu"])
    advance(app, 2)
    app.claim("other", worker="bob", tags=["gpu", "eu"])
    app.claim(worker="cy", tags=["eu"])
    start()
    claim = app.claim(worker="ann", tags=["gpu"])

    def names(*tag, **options):
        return [each.name for each in claim.peers(*tag, **options)]

    assert (names(), names("gpu"), names(["gpu", "eu"]), names("tpu")) == (
        ["bob", "cy"],
        ["bob"],
        ["bob"],
        [],
    )
    assert names("eu", queue="default") == ["cy"]
    assert [(each.name, each.running) for each in app.peers(tag="gpu")] == [("ann", 1), ("bob", 0)]


def test_a_remote_step_gets_the_results_that_its_run_comes_after(make_app):
    research, write = one_step(lambda ctx: {"text": "x" * 300_000}, name="research"), remote()

    @workflow
    def plan(ctx):
        return ctx.gather([ctx.spawn("write", write, after=ctx.spawn("facts", research))])

    app = make_app(plan, research, write)
    app.start(plan)
    app.drain()

    assert app.claim(worker="ann").earlier_results == {"facts": {"text": "x" * 300_000}}


def test_the_awaitable_twins(app, start):
    run = start()

    async def work():
        claim = await app.aclaim(worker="ann")
        await claim.aretry_after(0)
        claim = await app.aclaim(worker="ann")
        await claim.stream().awrite("a")
        await claim.stream().awrite_many(["b"])
        await claim.acheckpoint("peers", await claim.apeers())
        await claim.aspend("tokens", 1)
        await claim.markers.aclaim("key", "ann")
        return await claim.aask("Fine?")

    app.question(asyncio.run(work())).answer(True, by="ana")
    (claim := app.claim(worker="ann")).complete(claim.checkpoints)
    assert (run.result(), streamed(run), run.status().spent) == ({"peers": []}, ["a", "b"], {"tokens": 1})
