"""The commands, with a file that has only workflows and an entity."""

import json
import re

import pytest

from orchestrator import Permanent, step, workflow
from tests.helpers import write

SOURCE = """
    from orchestrator import Entity, Permanent, step, workflow

    cart = Entity("cart", state=dict)

    @step
    def reserve(ctx, item: str):
        print("reserving")
        if item == "bad":
            raise Permanent("sold out")
        return item.upper()

    @cart.handler
    def add(ctx, state, item: str):
        state[item] = reserve(ctx, item)
        return len(state)

    @workflow
    def checkout(ctx, items: list[str]):
        ctx.publish("stage", {"items": len(items)})
        for item in items:
            reserve(ctx, item)
        return ctx.entity(cart, "ana").call(add, items[0])

    @workflow
    def approval(ctx):
        return ctx.select("approve", "reject").source
"""


@pytest.fixture
def shop(url):
    return write("shop.py", SOURCE)


def test_a_workflow_runs_with_the_entity_that_it_calls(cli, shop):
    ran = cli("run", shop, "checkout", "--input", '["a", "b"]', "--id", "r")

    assert (ran.code, ran.out.splitlines()[-1]) == (0, "Run r is completed (result 1)")
    assert "done  reserve#2" in ran.out and "a call of an entity" in ran.out
    assert [line.split()[0] for line in cli("status", "r").out.splitlines()[-3:]] == [
        "reserve",
        "reserve#2",
        "checkout",
    ]
    assert (cli("result", "r").out, cli("result", "r", "--of", "reserve#2").out) == ("1\n", '"B"\n')
    assert cli("published", "r", "stage").out == '{"items": 2}\n'
    assert json.loads(cli("published", "r", "--json").out) == {"stage": {"items": 2}}
    missing = cli("published", "r", "other")
    assert missing.code == 2 and "has not published 'other'" in missing.err


def test_an_entity_is_called_read_and_listed_under_any_key(cli, shop):
    key = "eu/[red]a:b \x1b[2J"
    assert cli("entity", "send", shop, "cart", key, "add", "--input", '"a"', "--id", "first").out == "first\n"
    waited = cli("entity", "call", shop, "cart", key, "add", "--input", '"b"', "--timeout", "0")
    assert waited.code == 1 and "none is running" in waited.err and "Traceback" not in waited.err
    assert "queued" in cli("entity", "get", "cart", key).out

    assert cli("entity", "call", shop, "cart", key, "add", "--input", '"c"', "--execute").out == "3\n"
    failed = cli("entity", "call", shop, "cart", key, "add", "--input", '"bad"', "--execute")

    assert (failed.code, failed.out) == (1, "") and "sold out" in failed.err
    found = json.loads(cli("entity", "get", "cart", key, "--json").out)
    assert found["state"] == {"a": "A", "b": "B", "c": "C"}
    assert [each["status"] for each in found["recent"]] == ["compensated", *["completed"] * 3]
    for arguments in ("entities", "cart", "eu/"), ("entity", "events", "cart", key), ("status", "first"):
        shown = cli(*arguments).out
        assert "eu/[red]a:b" in shown and "\x1b" not in shown
    assert json.loads(cli("entities", "--after", f"cart:{key}", "--json").out) == []
    for arguments in ("entities", "crat"), ("entity", "get", "crat", key), ("entity", "events", "crat", key):
        misspelt = cli(*arguments)
        assert (misspelt.code, misspelt.out) == (2, "") and "Did you mean 'cart'?" in misspelt.err


def test_a_burst_of_starts_gives_one_run(cli, shop, app):
    start = "start", shop, "checkout", "--debounce", "ana"
    ids = {cli(*start, "--period", "1h", "--input", f'["{item}"]').out for item in "ab"}

    [run] = app.runs()
    assert (ids, run.input) == ({f"{run.id}\n"}, ["b"])
    refused = cli(*start)
    assert refused.code == 2 and "--period" in refused.err


def test_a_signal_that_a_select_waits_for_gets_no_hint(cli, shop):
    assert "for signal approve or signal reject" in cli("run", shop, "approval", "--id", "r").out
    assert "'approve'" in cli("signal", "r", "aprove").err
    assert cli("signal", "r", "approve").err == ""


def test_the_status_of_many_calls_keeps_the_one_that_escalated(cli, shop, app):
    @step(on_failure="escalate")
    def check(ctx, number):
        if number == 120:
            raise Permanent("odd one")

    @workflow
    def many(ctx):
        ctx.gather([check.start(ctx, number) for number in range(250)])

    app.run(many, id="r")

    shown = cli("status", "r").out
    assert "check#121" in shown and "check#122" not in shown
    assert "and 170 more (170 completed)" in shown
    assert "check#121" in cli("escalations", "--step", "check").out
    assert re.search(r'arguments +\{"number": ?120\}', cli("escalations", "r").out)
