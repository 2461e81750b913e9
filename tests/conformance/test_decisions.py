import asyncio

import pytest

from orchestrator import Conflict, InvalidInput, NotFound, Refused
from tests.helpers import agrees_with_its_log, drained, one_step, plant

THREE = ["ana", "ben", "cy"]


def vote(app, id="v", **changes):
    return app.decisions.vote(id, **{"voters": THREE, "timeout": 60, "default": "hold"} | changes)


def consensus(app, id="c", **changes):
    return app.decisions.consensus(id, **{"members": THREE, "proposal": "go", "timeout": 60} | changes)


def outcome(decision):
    status = decision.status()
    return status.state, status.choice, status.how


def reader(id="v", **options):
    return one_step(lambda ctx: ctx.decision(id, **options).choice)


def test_a_vote_closes_as_soon_as_it_is_certain_and_explains_itself(make_app):
    opened = vote(make_app(), subject={"pr": 7})
    opened.cast("ana", "ship", reason="tests pass")
    assert outcome(opened) == ("open", None, None)
    (same := make_app().decisions.get("v")).cast("ben", "ship")
    same.cast("ben", "ship")

    assert outcome(opened) == ("decided", "ship", "majority")
    assert [(each.by, each.what, each.reason) for each in same.explain()][1:] == [
        ("ana", "votes 'ship', with weight 1", "tests pass"),
        ("ben", "votes 'ship', with weight 1", ""),
        (None, "the choice is 'ship', by majority", "'ship' has 2 of 3, and no other choice can reach that."),
    ]


def test_what_may_not_be_said_is_refused_by_name_and_changes_nothing(app):
    open_vote, closed, agreeing = (
        vote(app, authorities=["boss"]),
        vote(app, "w", voters=["a", "b", "c"]),
        consensus(app),
    )
    auction = app.decisions.auction("a", timeout=60)
    open_vote.cast("ana", 1), closed.cast("a", 1), closed.cast("b", 1)
    before = app.events()
    for error, words, call in [
        (Refused, "'anna' is not one of the voters.*'ana'", lambda: open_vote.cast("anna", 1)),
        (Refused, "'ana' has cast another ballot", lambda: open_vote.cast("ana", True)),
        (Refused, "ballot of 'c' is late", lambda: closed.cast("c", 1)),
        (
            Refused,
            "'ana' is not one of the authorities",
            lambda: open_vote.override("ana", 1, reason="I say"),
        ),
        (InvalidInput, "'boss' needs a reason", lambda: open_vote.override("boss", 1, reason=" ")),
        (InvalidInput, "'ben' must be true or false", lambda: agreeing.cast("ben", "go")),
        (NotFound, "no proposal 'stay'", lambda: agreeing.cast("ben", True, proposal="stay")),
        (Refused, "takes no bid", lambda: open_vote.bid("ana", 1)),
        (Refused, "takes no ballot", lambda: auction.cast("ana", 1)),
        (InvalidInput, "cost in the bid of 'van'.*nan", lambda: auction.bid("van", float("nan"))),
        (InvalidInput, "'load' in the bid of 'van'.*inf", lambda: auction.bid("van", 1, load=float("inf"))),
        *(
            (
                InvalidInput,
                "weight of voter 'ben'",
                lambda weight=weight: vote(app, "x", voters={"ben": weight}),
            )
            for weight in (0, -1, float("nan"), True, "2")
        ),
        (InvalidInput, "default.*required", lambda: vote(app, "x", default=None)),
        (InvalidInput, "timeout", lambda: vote(app, "x", timeout=None)),
        (InvalidInput, "no voters", lambda: vote(app, "x", voters=[])),
        (InvalidInput, "'ana' is named twice", lambda: consensus(app, "x", members=["ana", "ana"])),
        (Conflict, "differs in default", lambda: vote(app, "w", voters=["c", "b", "a"], default="other")),
        (Conflict, "call `propose`", lambda: consensus(app, proposal="stay")),
        (NotFound, "'x'", lambda: app.decisions.get("x")),
    ]:
        with pytest.raises(error, match=words):
            call()

    assert app.events() == before


@pytest.mark.parametrize("first", ["status", "list", "a late ballot", "a worker", "opening it again"])
def test_whoever_first_finds_a_decision_overdue_closes_it(app, clock, first):
    decision = vote(app)
    decision.cast("ana", "ship")
    clock.tick(60)
    if first == "a late ballot":
        with pytest.raises(Refused, match="late"):
            decision.cast("ben", "ship")
    else:
        {"status": decision.status, "list": app.decisions.list, "a worker": app.drain}.get(
            first, lambda: vote(app)
        )()

    assert [event.type for event in app.events()].count("DecisionMade") == 1
    assert outcome(decision) == ("decided", "hold", "default")


def test_an_authority_overrides_until_a_step_has_read_the_outcome(app):
    run, decision = drained(app, reader()), vote(app, voters=["ana"], authorities=["ceo", "legal"])
    assert run.status().waiting_for == "the outcome of decision 'v'"
    decision.cast("ana", "ship")
    decision.override("legal", "hold", reason="a licence")
    with pytest.raises(Conflict):
        decision.override("ceo", "launch", reason="stale", expected_version=3)
    decision.override("ceo", "launch", reason="we bought it")
    with pytest.raises(Refused, match="'ceo' has, and is of higher rank"):
        decision.override("legal", "hold", reason="still")
    app.drain()
    with pytest.raises(Refused, match="read by step 'step'"):
        decision.override("ceo", "stop", reason="too late")

    assert (run.result(0), outcome(decision)) == ("launch", ("decided", "launch", "override"))
    assert [each.reason for each in decision.explain() if "overrides" in each.what] == [
        "a licence",
        "we bought it",
    ]


def test_a_step_that_looks_at_the_status_has_read_it_too(app):
    decision = vote(app, voters=["ana"], authorities=["ceo"])
    decision.cast("ana", "ship")
    drained(app, one_step(lambda ctx: ctx.decisions.get("v").status().choice))

    with pytest.raises(Refused, match="read by"):
        decision.override("ceo", "stop", reason="too late")


def test_a_consensus_that_is_not_reached_in_time_waits_for_a_person(app, clock):
    def step(ctx):
        consensus(ctx, subject="the dam").cast("ana", True, reason="it is full")
        return ctx.decision("c").choice

    run = drained(app, one_step(step), id="c", labels={"site": "north"})
    clock.tick(60)
    [escalation] = app.escalations(saga="saga", step="step", labels={"site": "north"}, error_type="Undecided")
    app.drain()
    report = escalation.report
    assert (escalation.run_id, escalation.decision_id, report["input"]) == ("c", "c", '"the dam"')
    assert ("'ben', 'cy'" in report["error"]["message"], report["decided"][1]["reason"]) == (
        True,
        "it is full",
    )
    assert agrees_with_its_log(run).status == "running"

    with pytest.raises(Refused, match="nothing to undo"):
        escalation.resolve("compensate", by="dee", reason="no")
    escalation.resolve("complete", by="dee", reason="I have looked")
    with pytest.raises(Refused, match="not open"):
        escalation.resolve("skip", by="eve", reason="too late")
    app.drain()
    assert (run.result(0), app.escalations()) == ("go", [])


def test_the_inbox_pages_through_tasks_and_decisions_and_answers_them_in_bulk(app, clock):
    for number in range(4):
        if number % 2:
            consensus(app, str(number), members=["ana"]).cast("ana", False)
        else:
            app.enqueue("task", id=str(number), on_failure="escalate")
            app.claim(worker="agent").fail("no", permanent=True)
        clock.tick(1)
    first = app.escalations(limit=2)
    ids = [each.id for each in (*first, *app.escalations(after=first[-1].id))]
    assert ids == ["0@5", "1@d3", "2@5", "3@d3"]
    assert len(app.resolve_many(ids, "retry", by="dee", reason="again", dry_run=True).resolved) == 4

    assert app.resolve_many(ids, "retry", by="dee", reason="again").resolved == ids
    app.decisions.get("1").cast("ana", True)
    assert [(each.id, each.term) for each in app.decisions.list(state="decided", kind="consensus")] == [
        ("1", 2)
    ]


def test_rivals_that_split_the_members_get_a_new_term(app):
    decision = consensus(app)
    decision.propose("ben", "stay")
    decision.cast("ana", True), decision.cast("ben", True, proposal="stay"), decision.cast("cy", False)
    decision.cast("cy", False, term=1)
    with pytest.raises(Refused, match=r"cast this ballot in term 1.*give term=2"):
        decision.cast("cy", False)
    assert (decision.status().term, outcome(decision)) == (2, ("open", None, None))
    assert [each.term for each in decision.status().ballots] == [1, 1, 1]

    decision.cast("ana", True, proposal="stay"), decision.cast("ben", True, proposal="stay", term=2)
    assert outcome(decision) == ("decided", "stay", "consensus")


def test_a_wait_for_a_decision_can_time_out_but_not_on_one_that_came_first(app, clock):
    vote(app, "soon", timeout=5), vote(app, "late", timeout=50)
    soon, late = (
        drained(app, one_step(lambda ctx: ctx.decision(ctx.input, timeout=10).choice, name=id), id)
        for id in ("soon", "late")
    )
    clock.tick(100)
    app.drain()

    assert (soon.result(0), late.status().error.type) == ("hold", "TimeoutError")


def test_a_caller_of_run_stays_only_for_a_decision_that_is_about_to_close(app):
    async def step(ctx):
        await ctx.decisions.avote(ctx.run_id, voters=THREE, timeout=ctx.input, default="hold")
        return (await ctx.adecision(ctx.run_id)).choice

    saga = one_step(step)
    assert (app.run(saga, 0.2).result(0), app.run(saga, 60, id="far").status().status) == ("hold", "running")
    with pytest.raises(TimeoutError, match="still open"):
        asyncio.run(app.decisions.get("far").await_end(0.01))


def test_a_damaged_decision_holds_up_nothing_else(app, sql, clock):
    vote(app, "bad"), vote(app, "good")
    plant(sql, "decision:bad", 2, "FromTheFuture")
    clock.tick(60)
    run = drained(app, reader("good"))

    assert (run.result(0), [each.id for each in app.decisions.list()]) == ("hold", ["good"])


def test_a_step_does_not_cast_its_ballot_again_in_a_later_term(app):
    def step(ctx):
        (decision := consensus(ctx)).cast("ana", True)
        ctx.wait_for("on")
        return ctx.decision(decision).choice

    run, decision = drained(app, one_step(step)), app.decisions.get("c")
    decision.propose("ben", "stay"), decision.cast("ben", True, proposal="stay"), decision.cast("cy", False)
    run.signal("on")
    app.drain()
    assert [each.term for each in decision.status().ballots if each.voter == "ana"] == [1]
    decision.cast("ben", True, proposal="stay", term=2), decision.cast("cy", True, proposal="stay")
    decision.cast("ana", True)
    app.drain()

    assert run.result(0) == "stay"


def test_a_persons_answer_after_a_waits_timeout_is_too_late_for_it(app, clock):
    vote(app, timeout=1, default="escalate")
    run = drained(app, reader(timeout=60))
    clock.tick(600)
    app.escalations()[0].resolve("complete", by="dee", reason="at last", result="ship")
    app.drain()

    assert run.status().error.type == "TimeoutError"


def test_equal_numbers_are_one_choice_and_an_authoritys_yes_is_the_proposal(app):
    numbers, agreeing = vote(app), consensus(app, authorities=["boss"])
    numbers.cast("ana", [100]), numbers.cast("ben", [100.0])
    agreeing.override("boss", True, reason="go ahead")

    assert (numbers.status().choice, agreeing.status().choice) == ([100], "go")
