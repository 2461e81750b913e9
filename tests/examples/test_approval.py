from datetime import timedelta

import pytest

from orchestrator.testing import advance, prove
from sagas import approval as example
from sagas.approval import Expense, approval
from sagas.back_office import back_office
from tests.examples.back_office import RICH, charges, mail_to, reset

DESK = Expense(what="a desk", account=RICH, cents=45_000, approvers={"ana", "bo"})
ASKED, REMINDED, YES = "Please approve a desk.", "Reminder: please approve a desk.", {"approved": True}


@pytest.fixture
def app(make_app):
    return make_app(approval, lifespan=back_office)


@pytest.fixture
def run(app):
    run = app.start(approval, DESK)
    app.drain()
    assert charges() == [(RICH, 45_000)]
    return run


def test_only_the_approver_who_is_late_is_reminded(app, run):
    run.signal("verdict of bo", YES)
    advance(app, timedelta(days=3))
    run.signal("verdict of ana", YES)
    advance(app, timedelta(days=30))

    assert (run.result(), charges()) == ("approved by ana and bo", [(RICH, 45_000)])
    assert (mail_to("ana"), mail_to("bo")) == ([ASKED, REMINDED], [ASKED])


def test_one_refusal_gives_the_money_back_and_stops_the_reminders(app, run):
    run.signal("verdict of bo", {"approved": False, "reason": "we have one"})
    advance(app, timedelta(days=30))

    assert (run.status().status, run.status().error.message) == ("compensated", "bo refused: we have one")
    assert (charges(), mail_to("ana")) == ([], [ASKED])


def test_silence_gives_the_money_back_after_two_reminders(app, run):
    run.signal("verdict of ana", YES)
    advance(app, timedelta(days=7))

    assert (run.status().status, run.status().error.message) == ("compensated", "bo did not answer")
    assert (charges(), mail_to("bo")) == ([], [ASKED, REMINDED, REMINDED])


def test_whatever_fails_only_an_approved_expense_keeps_its_money():
    def check(status):
        assert charges() == [(RICH, 45_000)] * (status.status == "completed")
        assert mail_to("ana").count(ASKED) <= 1

    signals = {"verdict of ana": YES, "verdict of bo": YES}
    proof = prove(approval, DESK, app=example.app, signals=signals, check=check, reset=reset, budget=40)

    assert proof.outcomes.keys() == {"completed", "compensated", "cancelled"}
