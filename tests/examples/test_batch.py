import json
import threading
from pathlib import Path

import pytest

from orchestrator.testing import prove, stub
from sagas import batch as example
from sagas.back_office import back_office, charge
from sagas.batch import Batch, Tally, batch
from tests.examples.back_office import POOR, RICH, charges, reset
from tests.helpers import PATIENCE_S, ROOT, write


@pytest.fixture
def app(make_app):
    return make_app(batch, lifespan=back_office)


def invoices(count, unpaid=()):
    """Writes a file in which line n is for 30,000 + n cents."""
    lines = [{"account": POOR if n in unpaid else RICH, "cents": 30_000 + n} for n in range(1, count + 1)]
    return write("invoices.jsonl", "".join(f"{json.dumps(line)}\n" for line in lines))


def test_failures_give_up_their_places_and_the_rest_are_paid_once(app):
    path = invoices(30, unpaid={2, 4, 6})
    with Path(path).open("ab") as file:
        file.write(b"\xff not an invoice")
    run = app.run(batch, Batch(path=path, page_size=4))

    assert run.result() == Tally(paid=27, unpaid_lines=[2, 4, 6, 31])
    assert sorted(charges()) == [(RICH, 30_000 + n) for n in range(1, 31) if n not in (2, 4, 6)]
    assert (run.published("lines read"), run.status().input["lines_read"]) == (31, 20)


def test_the_window_slides_past_slow_payments_and_across_pages(app):
    last_has_ended, began, ended = threading.Event(), [], []

    def pay(ctx, account, cents):
        began.append(line := cents - 30_000)
        # Lines 1 and 2 keep two of the three places, so the others must take turns in the third.
        assert last_has_ended.wait(PATIENCE_S) if line <= 2 else ended == list(range(3, line))
        ended.append(line)
        if line == 8:
            last_has_ended.set()

    with stub(charge, pay):
        run = app.run(batch, Batch(path=invoices(8), page_size=3))

    assert (run.result(), sorted(began)) == (Tally(paid=8), list(range(1, 9)))


def test_the_sample_file_runs_from_the_command_line(cli):
    job = json.dumps({"path": str(ROOT / "sagas" / "invoices.jsonl")})

    assert cli("run", ROOT / "sagas" / "batch.py", "batch", "--input", job, "--id", "january").code == 0
    assert cli("result", "january").json() == {"paid": 9, "unpaid_lines": [2, 4, 6]}


def test_whatever_fails_no_invoice_is_paid_twice_and_the_tally_is_true():
    def check(status):
        paid = [cents - 30_000 for _, cents in charges()]
        assert len(paid) == len(set(paid))
        if status.status == "completed":
            tally = status.steps["batch"].result
            assert (tally["paid"], sorted(paid + tally["unpaid_lines"])) == (len(paid), [1, 2, 3, 4])

    job = Batch(path=invoices(4, unpaid={2}), page_size=3, window=2)
    proof = prove(batch, job, app=example.app, check=check, reset=reset, budget=40)

    assert proof.outcomes.keys() == {"completed", "compensated", "cancelled"}
