"""A decision is withdrawn when the task that opened it is cancelled or undone."""

import pytest

from orchestrator import Orchestrator, Refused
from orchestrator.coordination.decisions import writes as decision_writes
from tests.conformance.test_auctions import awarded
from tests.conformance.test_decisions import consensus, outcome, reader, vote
from tests.helpers import agrees_with_its_log, drained

WHY = "Run 'order' is cancelled."
WITHDRAWN = "withdrawn", None, "withdrawn"
OPENERS = {
    "vote": lambda app: vote(app, "d", authorities=["boss"]),
    "consensus": lambda app: consensus(app, "d", authorities=["boss"]),
    "auction": lambda app: app.decisions.auction(
        "d", timeout=60, bidders=["ana"], task="haul", default="ana", authorities=["boss"]
    ),
}


def withdraw(app, id):
    app._runtime.engine.commit(lambda transaction: decision_writes.withdraw(transaction, id, WHY, "operator"))


@pytest.mark.parametrize("kind", OPENERS)
def test_an_open_decision_ends_with_no_outcome_and_its_waiters_are_told_why(app, clock, kind):
    decision, saga = OPENERS[kind](app), reader("d")
    early = drained(app, saga)
    withdraw(app, "d")
    app.drain()
    late = drained(app, saga)
    with pytest.raises(Refused, match=r"is late.*withdrawn"):
        decision.bid("ana", 1) if kind == "auction" else decision.cast("ana", True)
    with pytest.raises(Refused, match="it is withdrawn"):
        decision.override("boss", "ana", reason="I say")
    clock.tick(60)
    app.drain()

    assert (outcome(decision), decision.wait(0).why, app.claim(worker="ana")) == (WITHDRAWN, WHY, None)
    assert [(each.what, each.reason) for each in decision.explain()][1:] == [("it is withdrawn", WHY)]
    assert [each.id for each in app.decisions.list(state="withdrawn")] == ["d"]
    for run in (early, late):
        error = agrees_with_its_log(run).error
        assert (error.type, error.message) == (
            "Refused",
            f"The {kind} 'd' is withdrawn, with no outcome. {WHY}",
        )


def test_the_bids_of_a_withdrawn_round_stay_sealed(app):
    (auction := app.decisions.auction("load", timeout=60)).bid("van", 7)
    withdraw(app, "load")

    assert ([bid.cost for bid in auction.status().bids], auction.explain()[1].what) == (
        [None],
        "makes a sealed bid",
    )


def test_an_escalated_decision_leaves_the_inbox(app):
    (decision := consensus(app, members=["ana"])).cast("ana", False)
    [escalation] = app.escalations()
    withdraw(app, "c")

    assert (outcome(decision), app.escalations()) == (WITHDRAWN, [])
    with pytest.raises(Refused, match="not open"):
        escalation.resolve("retry", by="dee", reason="again")


@pytest.mark.parametrize("is_claimed", [False, True])
def test_the_winners_task_is_cancelled_and_passes_to_nobody(app, clock, is_claimed):
    auction = awarded(app)
    task, claim = app.get(auction.status().task_id), is_claimed and app.claim(worker="van")
    withdraw(app, "load")
    if claim:
        claim.fail("stopped")
    clock.tick(600)
    app.drain()

    status = agrees_with_its_log(task)
    assert (status.status, status.error.message) == ("cancelled", f"The auction 'load' is withdrawn. {WHY}")
    assert (outcome(auction), app.claim(worker="van"), app.claim(worker="lorry")) == (WITHDRAWN, None, None)


def test_an_auction_that_is_overdue_when_withdrawn_leaves_no_task_to_claim(app, clock):
    auction = OPENERS["auction"](app)
    clock.tick(60)
    withdraw(app, "d")

    assert (outcome(auction), app.claim(worker="ana")) == (WITHDRAWN, None)


def test_what_is_absent_withdrawn_decided_or_done_is_left_as_it_is(app):
    vote(app, "decided", voters=["ana"]).cast("ana", "ship")
    app.decisions.auction("no task", timeout=60, bidders=["van"]).bid("van", 1)
    vote(app, "withdrawn"), withdraw(app, "withdrawn")
    done = awarded(app)
    app.claim(worker="van").complete()
    assert outcome(done) == ("decided", "van", "award")
    before = app.events()
    for id in ("absent", "withdrawn", "decided", "no task", "load"):
        withdraw(app, id)

    assert app.events() == before


def test_a_withdrawn_auction_is_verified_rebuilt_and_moved(app, tmp_path):
    awarded(app), withdraw(app, "load")
    app.export(tmp_path / "export.jsonl")

    assert (app.verify().faults, app.rebuild().faults) == ([], [])
    with Orchestrator(tmp_path / "other.db") as other:
        other.import_(tmp_path / "export.jsonl")
        assert other.decisions.get("load").status() == app.decisions.get("load").status()
