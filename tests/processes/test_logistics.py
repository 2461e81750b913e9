"""The sample orders. `tests/chaos/` runs this saga under faults."""

from tests.chaos.service_checks import imbalances
from tests.helpers import ROOT

LOGISTICS = ROOT / "sagas" / "logistics.py"


def test_the_sample_orders_can_be_run_twice(cli, app, tmp_path):
    command = (
        "run",
        LOGISTICS,
        "shipment",
        "--each",
        ROOT / "sagas" / "orders.csv",
        "--id",
        "order-{order_id}",
    )
    first = cli(*command)
    events = app.events()
    second = cli(*command)

    assert (first.code, second.code, second.out, app.events()) == (0, 0, first.out, events)
    assert "20 runs: 15 completed, 5 compensated" in first.out
    assert "20/20" in first.err
    assert all(reason in first.out for reason in ("out of stock", "card declined", "no truck"))
    assert list(imbalances(tmp_path / "logistics-data", app.runs())) == []
