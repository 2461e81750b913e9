"""The sagas in `sagas/`, proved."""

import sqlite3
from contextlib import ExitStack, closing

import pytest

from orchestrator import Fact
from orchestrator.testing import prove
from sagas import fraud, incident, logistics


def test_a_shipment_takes_all_that_it_needs_or_nothing():
    order = {"order_id": "1", "customer": "Alder Bakery", "sku": "FLOUR", "pallets": 3, "amount": "12.50"}

    def taken():
        used = [each.execute("SELECT sum(opening - free) FROM accounts").fetchone()[0] for each in books]
        return [*used, books[0].execute("SELECT count(*) FROM dispatches").fetchone()[0]]

    def reset():
        before[:] = taken()

    def check(status):
        change = [now - then for now, then in zip(taken(), before, strict=True)]
        assert change == ([3, 3, 1_250, 1] if status.status == "completed" else [0, 0, 0, 0])

    with logistics.services(), ExitStack() as stack:
        names, before = ("fleet", "warehouse", "payments"), []
        books = [stack.enter_context(closing(sqlite3.connect(f"logistics-data/{name}.db"))) for name in names]
        proof = prove(
            logistics.shipment,
            order | {"deliver_by": "2027-01-11"},
            app=logistics.app,
            check=check,
            reset=reset,
        )

    assert proof.outcomes.keys() == {"completed", "compensated", "cancelled"}
    assert (proof.outcomes["completed"] > 50, "single fault" in str(proof.left_out)) == (True, False)


@pytest.mark.parametrize(
    ("amount", "tries", "country", "answer"),
    [("40", 1, "DE", "approve"), ("9500", 9, "XX", "reject, and the account is frozen")],
)
def test_a_screening_freezes_an_account_only_if_it_says_so(amount, tries, country, answer):
    payment = {"payment_id": "1", "account": "a", "payee": "b", "amount": amount}
    answers = []

    def check(status):
        answers.append(said := status.steps["answer"].result if status.status == "completed" else None)
        assert said is None or said.split(",")[0] == answer.split(",")[0]
        assert fraud.app.facts.get("frozen/a").version == ("frozen" in (said or ""))

    prove(
        fraud.screening,
        payment | {"tries_today": tries, "country": country},
        app=fraud.app,
        check=check,
        budget=110,
    )

    assert answers[0] == answer


class Crashed:
    """Stands in for the storefront's process, which takes a tenth of a second to start."""

    def __init__(self):
        self.is_up = False

    def restart(self):
        self.is_up = True

    def complaint(self):
        return None if self.is_up else "nothing is listening"

    def last_logged(self):
        return "serving"

    def pid(self):
        return self.is_up

    has_pulse = pid


@pytest.mark.parametrize("saga", ["watch", "prober"])
def test_a_crashed_service_is_restarted_by_one_peer_or_a_person_is_told(monkeypatch, saga):
    service, app = Crashed(), incident.app
    alert = Fact("alerts/storefront", "nothing is listening", 1) if saga == "prober" else None
    monkeypatch.setattr(incident, "storefront", lambda: service)

    def reset():
        service.is_up = False
        for other in ("medic", "reader") if alert else ():
            app.start(other, alert, priority=-1)

    def check(status):
        restarts = [
            each
            for each in app.runs()
            if each.saga != "watch" and each.steps["restart"].status == "completed"
        ]
        assert len(restarts) == service.is_up
        # Without an alert there is no incident. Whoever cancels a peer's run has taken it over.
        has_no_alert = saga == "watch" and not app.facts.get("alerts/storefront").version
        assert service.is_up or app.escalations() or has_no_alert or (alert and status.status == "cancelled")

    proof = prove(saga, alert, app=app, check=check, reset=reset, budget=100)

    assert not any("no scenario reached" in each or "single fault" in each for each in proof.left_out)
