"""The working sagas that vote, agree and bid, each by the command at its top."""

import os
from subprocess import PIPE

import pytest

from orchestrator import Trigger
from sagas import bidding, fraud
from tests.helpers import PATIENCE_S, ROOT

SAGAS = ROOT / "sagas"


def payment(**changes):
    usual = {"account": "A", "payee": "shop", "amount": "10.00", "country": "DE", "tries_today": 0}
    return fraud.Payment(payment_id="1", **usual | changes)


@pytest.fixture
def screen(make_app, clock):
    app = make_app(fraud.screening)

    def screen(**changes):
        run = app.start(fraud.screening, payment(**changes))
        app.drain()
        return run

    screen.app = app
    return screen


def test_assessors_approve_and_compliance_overrides_them(screen):
    assert (screen().result(0), screen(payee="Volcano Holdings").result(0)) == ("approve", "reject")
    assert sorted(each.how for each in screen.app.decisions.list("review/")) == ["majority", "override"]


def test_an_account_is_frozen_only_by_consensus(screen):
    disputed = screen(amount="9000.00", tries_today=6, account="B")
    [escalation] = screen.app.escalations()
    escalation.resolve("skip", by="ana", reason="one assessor is not enough")
    stolen = screen(amount="9000.00", tries_today=9)

    assert (disputed.result(0), stolen.result(0)) == ("reject", "reject, and the account is frozen")
    assert [fact.key for fact in screen.app.facts.list("frozen/")] == ["frozen/A"]
    assert "is frozen" in screen().status().error.message


def test_a_payment_that_the_assessors_leave_open_goes_to_manual_review(cli, app):
    each = "--each", SAGAS / "payments.csv", "--id", "payment-{payment_id}"
    assert cli("run", SAGAS / "fraud.py", "screening", *each).code == 1
    assert "review/payment-3" in [each.decision_id for each in app.escalations()]

    override = "override", "review/payment-3", "compliance", "approve", "--reason", "the customer called"
    assert (cli("decision", *override).code, cli("worker", SAGAS / "fraud.py", "--until-idle").code) == (0, 0)
    assert app.get("payment-3").result(0) == "approve"


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_two_loads_race_for_the_last_truck_and_the_loser_plans_again(make_app, clock):
    app = make_app(
        bidding.haul, triggers=[Trigger(bidding.bidding, on="calls/*")], facts={"calls/*": bidding.Load}
    )
    runs = [app.start(bidding.haul, {"load_id": name, "pallets": 20, "km": 9}, id=name) for name in "ab"]
    for _ in range(3):
        app.drain()
        clock.tick(bidding.BIDDING_S)

    assert [each.choice for each in app.decisions.list()] == ["TRK-9", "TRK-9", None]
    assert [run.result(0) for run in runs] == ["a goes with TRK-9", "b goes with an outside haulier"]


def test_the_sample_loads_book_no_truck_twice(cli, app):
    assert (
        cli("run", SAGAS / "bidding.py", "haul", "--each", SAGAS / "loads.csv", "--id", "{load_id}").code == 0
    )

    carriers = {run.id: run.steps["book"].result for run in app.runs(saga="haul")}
    booked = {fact.value: fact.key.removeprefix("bookings/") for fact in app.facts.list("bookings/")}
    assert carriers == dict.fromkeys(["bread", "steel", "timber"], bidding.HAULIER) | booked
    assert bidding.HAULIER in (carriers["steel"], carriers["timber"])


@pytest.mark.skipif(os.name != "posix", reason="needs signals and flock")
@pytest.mark.parametrize(
    ("fault", "restarts", "report"),
    [("hang", 1, None), ("upstream", 0, "upstream database is unreachable"), ("config", 0, "KeyError")],
)
def test_peers_restart_a_broken_service_or_hand_a_report_over(
    spawn, app, monkeypatch, fault, restarts, report
):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    out, _ = spawn("-m", "sagas.incident", fault, stdout=PIPE, text=True).communicate(timeout=PATIENCE_S)

    reports = [str(each.report) for each in app.escalations()]
    assert (len(app.facts.history("incidents/storefront/1")), "Now it is well" in out) == (
        restarts,
        bool(restarts),
    )
    assert [report in each for each in reports] == ([True] if report else [])
