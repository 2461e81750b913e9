"""Facts and decisions beside a transaction that holds what they need."""

import pytest
from sqlalchemy import text

from orchestrator import StoreError
from orchestrator.coordination.facts import writes as fact_writes
from tests.helpers import PATIENCE_S, drained, eventually, one_step, types


def test_a_held_run_holds_up_no_write_or_claim_and_still_hears_of_them(app, engine):
    keys = list(map(str, range(60)))
    run = drained(app, one_step(lambda ctx: ctx.wait_for_fact(ctx.item).value, each=lambda ctx: keys))
    with engine.begin() as holder:
        run.signal("other", session=holder)
        app.facts.put_many(dict.fromkeys(keys, "news"), expect=dict.fromkeys(keys, 0))
        assert (app.claim(worker="agent"), "WaitEnded" in types(run)) == (None, False)
    app.work(until_idle=True)

    assert run.result(0) == ["news"] * 60


def test_a_result_that_rests_on_a_held_fact_waits_its_turn(app, engine):
    app.facts.put("k", 1, expected_version=0)
    returned = []
    with app.worker():
        with engine.begin() as holder:
            holder.execute(text("SELECT 1 FROM orchestrator_events WHERE stream = 'fact:k' FOR UPDATE"))
            run = app.start(one_step(lambda ctx: returned.append(ctx.expect({"k": 1}))))
            eventually(lambda: returned)
            assert app.start(one_step(lambda ctx: 1, name="other")).result(PATIENCE_S) == 1
            assert "TaskCompleted" not in types(run)

        assert run.wait(PATIENCE_S).steps["step"].attempts == 1


def test_a_fact_that_a_write_rests_on_cannot_be_created_meanwhile(make_app):
    app, rival = make_app(), make_app()

    def rest_on_it(transaction):
        fact_writes.expect(transaction, {"absent": 0})
        with pytest.raises(StoreError, match="Fact 'absent' is held"):
            rival._runtime.engine.commit(
                lambda other: fact_writes.expect(other, {"absent": 0}), lock_wait_s=0
            )

    app._runtime.engine.commit(rest_on_it)
