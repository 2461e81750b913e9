"""`stub` replaces a step's function, and leaves the rest of the step as it is."""

import asyncio
from decimal import Decimal
from unittest.mock import AsyncMock, Mock

import pytest

from orchestrator import DefinitionError, Retry, Saga, step, workflow
from orchestrator.testing import advance, prove, stub


@step
def charge(ctx, amount: Decimal, *, note: str = "") -> Decimal:
    return amount


@step
async def acharge(ctx, amount: Decimal, *, note: str = "") -> Decimal:
    return amount


@workflow
def plain(ctx) -> list[Decimal]:
    return [charge(ctx, Decimal(1), note="a"), acharge(ctx, Decimal(2))]


@workflow
async def awaiting(ctx) -> list[Decimal]:
    return [await charge.acall(ctx, Decimal(1), note="a"), await acharge(ctx, Decimal(2))]


async def tenfold(ctx, amount, note):
    await asyncio.sleep(0)
    return amount * 10


@pytest.mark.parametrize("saga", [plain, awaiting])
@pytest.mark.parametrize("fake", [lambda ctx, amount, note: amount * 10, tenfold], ids=["sync", "async"])
def test_either_kind_of_function_replaces_either_kind_of_step_until_the_block_ends(app, saga, fake):
    with stub(charge, fake), stub(acharge, fake):
        assert app.run(saga).result() == [10, 20]

    assert app.run(saga).result() == [1, 2]


def test_mocks_get_the_arguments_and_blocks_nest_and_end_on_an_error(app):
    outer, inner = Mock(return_value=Decimal(7)), AsyncMock(return_value=Decimal(8))

    with stub(charge, outer):
        with pytest.raises(LookupError), stub(charge, inner):
            assert app.run(plain).result() == [8, 2]
            raise LookupError
        assert app.run(plain).result() == [7, 2]

    for mock in (outer, inner):
        assert (mock.call_args.args[1:], mock.call_args.kwargs) == ((Decimal(1),), {"note": "a"})


def test_the_step_keeps_its_retries_and_its_compensation(app):
    undone, failing = [], Mock(side_effect=OSError)
    pay = step(lambda ctx, amount: amount, name="pay", retry=Retry(max_attempts=4))
    pay.compensate(lambda ctx, result, amount: undone.append(amount))

    with stub(pay, failing):
        run = app.start(workflow(lambda ctx: pay(ctx, 5), name="order"))
        advance(app, 600)

    assert (run.status().status, failing.call_count, undone) == ("compensated", 4, [5])


def test_the_result_has_the_steps_own_type_though_that_is_resolved_late(app):
    module = {"step": step}
    exec("@step\ndef price(ctx) -> 'Money': ...\nfrom decimal import Decimal as Money", module)
    price = module["price"]

    with stub(price, lambda ctx: Decimal("1.50")):
        assert app.run(workflow(lambda ctx: repr(price(ctx)), name="order")).result() == "Decimal('1.50')"


def test_a_graphs_step_is_replaced_in_a_run_and_in_a_proof(app):
    saga, statuses = Saga("shop"), []
    pay = saga.step(lambda ctx: "real", name="pay")
    assert app.run(saga).result() == "real"

    with stub(pay, lambda ctx: "fake"):
        assert app.run(saga).result() == "fake"
        prove(saga, check=statuses.append, scenarios=1)

    assert statuses[0].steps["pay"].result == "fake"


def generator(ctx, amount, note):
    yield


@pytest.mark.parametrize(
    ("replaced", "fake", "message"),
    [
        (plain, Mock(), "stub takes a step that has a function, not Workflow"),
        (Saga("shop").remote("agent"), Mock(), "stub takes a step that has a function"),
        (charge, 7, "stub of step 'charge' must be a callable"),
        (charge, lambda ctx: 7, r"is called as fn\(ctx, amount, note\), but takes only ctx"),
        (charge, lambda ctx, amount: 7, r"stub of step 'charge' is called as fn\(ctx, amount"),
        (Saga("shop").step(Mock(), name="pay"), lambda ctx, amount: 7, r"is called as fn\(ctx\)"),
        (charge, generator, "is a generator"),
    ],
)
def test_what_cannot_stand_in_for_a_step_is_refused_at_once(replaced, fake, message):
    with pytest.raises(DefinitionError, match=message), stub(replaced, fake):
        pass
