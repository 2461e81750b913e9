import re
import subprocess
import sys

import pytest

from orchestrator import Entity, Saga, step, workflow
from orchestrator.testing import history
from tests.helpers import declined, drained, one_step, write

TESTS = """
    from orchestrator import Orchestrator, Permanent, Saga, step, workflow
    from orchestrator.testing import prove

    shop = Saga("shop")

    @shop.step
    def pay(ctx):
        if ctx.input == "wait":
            ctx.wait_for("approve")
        raise Permanent(f"no {ctx.input}")

    def test_first(saga_app, make_saga_app):
        saga_app.start(shop, "wait", id="one")
        make_saga_app(sagas=[shop]).drain()
        assert saga_app.get("one").status().status == "completed"

    def test_second(saga_app):
        assert saga_app.runs() == []
        prove(shop, "card", check=lambda status: None, budget=2)

    def test_with_an_app_of_its_own():
        run = Orchestrator(":memory:").run(shop, "money", id="two")
        run.result()

    @step
    def charge(ctx, amount):
        raise Permanent("no credit")

    @workflow
    def checkout(ctx, amount):
        charge(ctx, amount)

    def test_a_workflow(saga_app):
        saga_app.run(checkout, 40).result()

    def test_a_proof_of_a_workflow(saga_app):
        prove(checkout, 40, app=saga_app, budget=3)
"""


def pytest_on(*arguments):
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--assert=plain", *arguments]
    return subprocess.run(command, capture_output=True, text=True).stdout


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_each_test_has_its_own_database_and_a_failure_tells_its_runs_history(database, request, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_DB", "production.db")
    server = request.getfixturevalue("postgres") if database == "postgres" else None

    out = pytest_on(write("test_shop.py", TESTS), *(["--saga-db", server.url()] if server else []))

    assert "3 failed, 2 passed" in out
    assert "test_shop.py::test_second\nSaga 'shop' passed 2 scenarios" in out
    assert "run one: running, waiting for approve" in out
    assert "Step 'pay' began to wait for signal 'approve'" in out
    assert "Attempt 1 of step 'pay' failed permanently: Permanent: no money" in out
    assert """Step 'charge' was called with {"amount":40}.""" in out
    assert "test_shop.py::test_a_proof_of_a_workflow\nSaga 'checkout' passed 3 scenarios" in out
    assert list(request.getfixturevalue("tmp_path").glob("*.db*")) == []
    if server:
        assert server.sql("SELECT nspname FROM pg_namespace WHERE starts_with(nspname, 'saga_test')") == []


def test_the_plugin_loads_no_engine():
    code = "import sys, orchestrator.testing.plugin; print({'pydantic', 'sqlalchemy'} & sys.modules.keys())"

    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_a_history_has_children_and_open_claims_and_keeps_users_text_as_text(app):
    child, saga = one_step(declined, name="child"), Saga("saga")

    @saga.step(on_failure="skip")
    def call(ctx):
        ctx.checkpoint("{0}\n", lambda: "x" * 500)
        return ctx.call("kid\x1b", child)

    saga.step(lambda ctx: ctx.emit("Paid", {"role": 1, "error": 2}), name="emit")
    saga.remote("outside")
    run = drained(app, saga, {"a": "é"})
    app.claim(worker="agent")

    lines = [line.split(maxsplit=1)[1] for line in history(run).splitlines()]

    assert re.fullmatch(r"""Run '.+' of saga 'saga' was started by .+, with input {"a":"é"}\.""", lines[0])
    assert lines[1] == rf"""Step 'call' stored '{{0}}\n' = "{"x" * 96}..."""
    assert r"kid\x1b: Attempt 1 of step 'step' failed permanently: Permanent: declined." in lines
    assert lines[-2:] == ["Step 'emit' completed.", "Step 'outside' was claimed by worker 'agent'."]


def test_a_history_has_the_calls_of_steps_and_entities_and_not_the_waits_for_calls(app):
    cart, reserve = Entity("cart", state=dict), step(lambda ctx, item: item.upper(), name="reserve")
    reserve.compensate(lambda ctx, result: None)
    add = cart.handler(lambda ctx, state: reserve(ctx, "milk"), name="add")

    @workflow
    def order(ctx):
        ctx.entity(cart, "ana").call(add)
        reserve(ctx, "tea")
        reserve(ctx, "jam")
        raise LookupError("closed")

    lines = [line.split(maxsplit=1)[1] for line in history(drained(app, order)).splitlines()]

    assert [line for line in lines if "reserve" in line] == [
        """cart.add: Step 'reserve' was called with {"item":"milk"}.""",
        """cart.add: Step 'reserve' completed with "MILK".""",
        """Step 'reserve' was called with {"item":"tea"}.""",
        """Step 'reserve' completed with "TEA".""",
        """Step 'reserve#2' was called with {"item":"jam"}.""",
        """Step 'reserve#2' completed with "JAM".""",
        "The compensation of step 'reserve#2' completed.",
        "The compensation of step 'reserve' completed.",
    ]
    assert """cart.add: Workflow 'cart.add' completed with "MILK".""" in lines
