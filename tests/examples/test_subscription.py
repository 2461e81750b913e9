from datetime import UTC, datetime, timedelta

import pytest

from orchestrator.testing import advance, prove
from sagas import subscription as example
from sagas.back_office import back_office
from sagas.subscription import Plan, months_after, subscription
from tests.examples.back_office import POOR, RICH, charges, mail_to, reset

DAY = timedelta(days=1)


@pytest.fixture
def app(make_app):
    return make_app(subscription, lifespan=back_office)


def subscribe(app, account, cents):
    run = app.start(subscription, Plan(email="ana", account=account, cents=cents), id="ana")
    app.drain()
    return run


def test_it_bills_for_ten_years_under_one_id_with_a_short_history(app):
    run = subscribe(app, RICH, 900)
    advance(app, 3_645 * DAY)

    assert charges() == [(RICH, 900)] * 120
    assert (
        [each.id for each in app.runs()]
        == [each.id for each in app.runs(labels={"months_paid": 120})]
        == ["ana"]
    )
    assert list(run.status().steps) == ["charge", "mail", "subscription"]

    run.signal("stop")
    advance(app, 90 * DAY)
    assert (run.result(), len(charges())) == ("stopped", 120)


def test_it_lapses_after_three_reminders_and_keeps_the_earlier_month(app):
    run = subscribe(app, POOR, 20_000)
    advance(app, 40 * DAY)
    assert run.published("standing") == "overdue"
    advance(app, 10 * DAY)

    assert run.result() == run.published("standing") == "lapsed"
    assert charges() == [(POOR, 20_000)]
    assert mail_to("ana") == [
        "Thank you. Month 1 is paid.",
        *[f"Your payment failed: card declined for {POOR}."] * 3,
        "Your subscription has lapsed.",
    ]


def test_a_new_card_pays_at_once_and_a_cancel_refunds_no_paid_month(app):
    run = subscribe(app, POOR, 30_000)
    run.signal("card", RICH)
    app.drain()
    assert (run.published("standing"), charges()) == ("paid", [(RICH, 30_000)])

    run.signal("card", "Cedar Stores")
    advance(app, 32 * DAY)
    run.cancel()
    app.drain()
    assert (run.status().status, charges()) == ("cancelled", [(RICH, 30_000), ("Cedar Stores", 30_000)])


def test_the_day_of_renewal_does_not_drift():
    since = datetime(2027, 12, 31, tzinfo=UTC)

    assert [f"{months_after(since, n):%F}" for n in (2, 3, 12)] == ["2028-02-29", "2028-03-31", "2028-12-31"]


def test_whatever_fails_each_paid_month_is_charged_once():
    def check(status):
        months = int(status.labels.get("months_paid", 0))
        # A cancel can come between the commit and the label.
        assert len(charges()) - months in ((0, 1) if status.status == "cancelled" else (0,))

    plan = Plan(email="ana", account=POOR, cents=10_000)
    proof = prove(subscription, plan, app=example.app, check=check, reset=reset, budget=20)

    assert {"completed", "cancelled"} <= proof.outcomes.keys()
