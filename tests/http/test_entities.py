"""Entities, published values and debounced starts, over HTTP and MCP."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from orchestrator import Debounce, step, workflow
from tests.helpers import PATIENCE_S, eventually
from tests.http.carts import ODD_KEYS, carts, quote
from tests.http.conftest import both
from tests.http.servers import ok, problem, segment, waiters

EVERY_SCOPE = "read", "work", "signal", "operate"


@step(queue="far")
def ship(ctx):
    pass


@workflow
def shipping(ctx):
    ship(ctx)


@pytest.fixture
def app(make_app):
    # The streams of "cart2" come before those of "cart", since a colon sorts after a digit.
    return make_app(quote, shipping, entities=[carts(), carts("cart2"), carts("SECRET/safe", queue="far")])


def tool(client, name, /, **arguments):
    is_error, text = client.tool(name, **arguments)
    assert not is_error, text
    return json.loads(text)


@both
def test_a_call_is_queued_waited_for_and_safe_to_repeat(http, app):
    calls = "/entities/cart/ana/calls"
    assert [http.read("/entities/cart/ana")[name] for name in ("state", "version")] == [{"items": []}, 0]

    sent = http.send_json(calls, handler="add", input="book", id="one/1")
    assert (sent.status_code, sent.json()["status"], sent.json()["result"]) == (201, "running", None)
    assert ok(http.get(sent.url.join(sent.headers["location"])))["saga"] == "cart.add"
    with app.worker():
        again = http.do(f"{calls}?wait={PATIENCE_S}", handler="add", input="book", id="one/1")
        failed = http.do(f"{calls}?wait={PATIENCE_S}", handler="add", input="bad")

    assert again == {"id": "one/1", "status": "completed", "result": 1, "error": None}
    assert (failed["status"], failed["error"]["message"]) == ("compensated", "sold out")
    assert http.read("/entities/cart/ana")["state"] == {"items": ["book"]}
    problem(http.send_json(calls, handler="add", input="pen", id="one/1"), 409, "conflict")
    problem(
        http.send_json("/entities/cart/bo/calls", handler="add", input="book", id="one/1"), 409, "conflict"
    )


@both
def test_the_queue_and_the_earlier_calls_are_listed_in_order(http, app):
    for id, handler, input in ("a", "add", "bad"), ("b", "hold", None), ("c", "add", "x"), ("d", "add", "y"):
        http.do("/entities/cart/ana/calls", handler=handler, input=input, id=id)
    http.do("/entities/cart/ana/calls", handler="add", input="z", id="late", delay="1h")
    app.drain()

    found = http.read("/entities/cart/ana", calls=2)
    assert (found["current"], found["waiting"]) == ("b", 2)
    assert [(each["id"], each["handler"]) for each in found["queue"]] == [("b", "hold"), ("c", "add")]
    assert [(each["id"], each["error"]["message"]) for each in found["recent"]] == [("a", "sold out")]
    pages = http.pages("/entities/cart/ana/calls", limit=3)
    assert [[each["id"] for each in page] for page in pages] == [["d", "c", "b"], ["a"]]
    with http.follow("/entities/cart/ana/events", type="EntityCallEnded") as frames:
        app.get("b").signal("go")
        app.drain()
        assert [each["data"]["data"]["run"] for each in islice(frames, 4)] == ["a", "b", "c", "d"]


@both
def test_any_text_is_a_key(http, app):
    for key in ODD_KEYS:
        http.do(f"/entities/SECRET%2Fsafe/{segment(key)}/calls", handler="add", input=key)
    app.drain()

    for key in ODD_KEYS:
        found = http.read(f"/entities/SECRET%2Fsafe/{segment(key)}")
        assert (found["entity"], found["key"], found["state"]) == ("SECRET/safe", key, {"items": [key]})
    assert [each["key"] for page in http.pages("/entities", limit=2) for each in page] == sorted(ODD_KEYS)
    assert [each["key"] for each in http.read("/entities", entity="SECRET/safe", prefix="eu/")] == ["eu/ana"]
    assert len(http.read("/entities/SECRET%2Fsafe/eu/ana/events")) == 2


def test_a_bad_request_names_its_cause_and_queues_nothing(http, serve, make_app, app):
    calls = "/entities/cart/ana/calls"
    problem(http.send_json(calls, handler="ad"), 404, "not_found", "'add'")
    problem(http.send_json("/entities/crat/ana/calls", handler="add"), 404, "not_found", "'cart'")
    problem(http.send_json(calls, handler="add", input=[1]), 422, "invalid_input", "input")
    problem(http.send_json(calls, handler="add", input="x", delay="soon"), 422, "invalid_input", "delay")
    problem(http.send_json(f"{calls}?wait=1h", handler="add", input="x"), 422, "invalid_input", "limit")
    problem(http.send_json("/runs", saga="cart.add"), 422, "invalid_input", "needs a key")
    problem(http.get("/entities/cart/a%00b"), 422, "invalid_input", "key")
    problem(http.get("/entities", params={"prefix": "a"}), 422, "invalid_input", "name that entity")
    problem(http.get("/entities", params={"after": "ana"}), 422, "invalid_input", "cart:ana")
    without_code = serve(make_app())
    problem(without_code.send_json(calls, handler="add", input="x"), 404, "not_found", "no entity")
    assert app.runs() == []


def test_a_kind_of_entity_that_nothing_knows_is_not_found(http, serve, make_app, app, holder):
    without_code = serve(make_app())
    problem(without_code.get("/entities/cart/ana"), 404, "not_found", "no call of an entity named 'cart'")
    for entity, key in ("cart", "a"), ("cart", "b"), ("SECRET/safe", "c"):
        app.entity(entity, key).send("hold")
    app.entity("cart2", "d").send("hold", delay=3600)

    for client in (http, without_code):
        for path in ("/crat/a", "/crat/a/calls", "/crat/a/events", "?entity=crat"):
            problem(client.get(f"/entities{path}"), 404, "not_found", "Did you mean 'cart'?")
        assert "Did you mean 'SECRET/safe'?" in client.tool("read_entity", entity="SECRET/saf", key="c")[1]
    for known in ("cart/never-called", "cart2/d"):
        assert without_code.read(f"/entities/{known}")["version"] == 0
    ana = holder("ana", *EVERY_SCOPE, sagas=["cart.add", "cart.hold"])
    for path in ("/SECRET%2Fsaf/c", "/SECRET%2Fsaf/c/calls", "/SECRET%2Fsaf/c/events", "?entity=SECRET/saf"):
        assert "safe" not in problem(ana.get(f"/entities{path}"), 403, "forbidden")["detail"]
    assert "safe" not in ana.tool("read_entity", entity="SECRET/saf", key="c")[1]


@both
def test_a_published_value_is_read_or_waited_for(http, app):
    run = app.run(quote, 5, id="q/1")
    assert http.read("/runs/q%2F1/published") == {"stage": "asked"}
    problem(http.get("/runs/q%2F1/published/result"), 409, "refused", "not published 'result' yet")
    problem(http.get("/runs/nobody/published/result"), 404, "not_found", "nobody")

    with ThreadPoolExecutor() as pool:
        value = pool.submit(http.read, "/runs/q%2F1/published/result", wait=PATIENCE_S)
        by_tool = pool.submit(tool, http, "read_published", run_id="q/1", name="result", wait=PATIENCE_S)
        never = pool.submit(http.get, "/runs/q%2F1/published/other", params={"wait": PATIENCE_S})
        eventually(lambda: waiters(http) == 3)
        run.signal("go")
        app.drain()
        assert value.result() == {"name": "result", "value": {"cents": 5}}
        assert by_tool.result() == {"published": True, "value": {"cents": 5}}
        run.signal("stop")
        app.drain()
        problem(never.result(), 404, "not_found", "has ended")
    assert tool(http, "read_published", run_id="q/1") == {"names": ["result", "stage"]}


def test_a_burst_of_starts_gives_one_run_and_labels_may_be_numbers(http):
    burst = {"key": "ana", "period": "1h", "max_wait": 7200}
    first = tool(http, "start_run", saga="quote", input=1, debounce_key="ana", debounce_period=3600)
    second = http.do("/runs", saga="quote", input=2, debounce=burst, labels={"size": 3.0, "rate": 0.5})
    other = http.do("/runs", saga="quote", input=3, debounce=burst | {"key": 7})

    assert first["run_id"] == second["id"] != other["id"]
    [found] = http.read("/runs", label="size=3")
    assert (found["input"], found["labels"]) == (2, {"size": "3", "rate": "0.5"})
    assert len(http.read("/events", type="BurstStarted")) == 2
    problem(http.send_json("/runs", saga="quote", id="x", debounce=burst), 422, "invalid_input", "no id")
    problem(http.send_json("/runs", saga="quote", debounce={"key": "a"}), 422, "invalid_input", "period")
    problem(http.send_json("/runs", saga="quote", labels={"a": True}), 422, "invalid_input", "labels.a")
    assert "debounce_period" in http.tool("start_run", saga="quote", debounce_key="a")[1]


def test_a_model_finds_calls_and_reads_entities(http, app):
    assert tool(http, "list_sagas") == {"sagas": ["quote", "shipping"]}
    assert tool(http, "list_handlers")["entities"]["cart"] == ["add", "hold"]
    assert tool(http, "list_handlers", entity="cart")["input_schemas"]["add"] == {"type": "string"}
    with app.worker():
        called = tool(
            http, "call_entity", entity="cart", key="a:b", handler="add", input="x", wait=PATIENCE_S
        )
    assert (called["status"], called["result"]) == ("completed", 1)
    assert tool(http, "read_entity", entity="cart", key="a:b")["value"] == {"items": ["x"]}

    keys = [f"{number:02}" + "k" * 400 for number in range(30)]
    for key in keys:
        app.entity("cart2", key).send("hold")
    page, listed = {"next": None}, []
    while not listed or page["next"]:
        page = tool(http, "list_entities", after=page["next"])
        listed += [each["key"] for each in page["entities"]]
    assert listed == [*keys, "a:b"]


@both
@pytest.mark.parametrize(
    "reach",
    [{"sagas": ["cart.add", "cart.hold", "cart2.add", "cart2.hold"]}, {"queues": ["default"]}],
    ids=["sagas", "queues"],
)
def test_a_restricted_token_reaches_only_its_own_entities(holder, http, app, reach):
    for entity, key in ("cart", "a"), ("cart", "b"), ("cart2", "c"), ("SECRET/safe", "SECRET"):
        app.entity(entity, key).send("add", key, id=f"{key}-call")
    app.drain()
    app.start(shipping, debounce=Debounce("SECRET", 3600))
    ana, theirs = holder("ana", *EVERY_SCOPE, **reach), {"entity": "SECRET/safe", "key": "SECRET"}

    assert [each["key"] for page in ana.pages("/entities", limit=1) for each in page] == ["c", "a", "b"]
    assert [each["key"] for each in tool(ana, "list_entities")["entities"]] == ["c", "a", "b"]
    assert list(tool(ana, "list_handlers")["entities"]) == ["cart", "cart2"]
    assert ana.read("/entities/cart/a", calls=1)["recent"][0]["id"] == "a-call"
    for archived in (False, True):
        streams = {each["stream"] for each in ana.read("/events", archived=archived)}
        assert {each for each in streams if each[:4] != "run:"} == {
            "entity:cart:a",
            "entity:cart:b",
            "entity:cart2:c",
        }
        app.compact(0, archive="archive")
    assert "SECRET" not in ana.get(f"{http.root}/console/data/session").text
    for ending in ("", "/calls", "/events"):
        problem(ana.get(f"/entities/SECRET%2Fsafe/SECRET{ending}"), 403, "forbidden", "restricted")
    problem(ana.get("/entities", params={"entity": "SECRET/safe"}), 403, "forbidden")
    problem(ana.send_json("/entities/SECRET%2Fsafe/x/calls", handler="hold"), 403, "forbidden")
    taken = ana.send_json("/entities/cart/a/calls", handler="add", input="x", id="SECRET-call")
    assert taken.status_code in (403, 409) and "safe" not in taken.text
    for name, arguments in {
        "read_entity": theirs,
        "call_entity": theirs | {"handler": "hold"},
        "list_entities": {"entity": "SECRET/safe"},
        "list_handlers": {"entity": "SECRET/safe"},
        "read_published": {"run_id": "SECRET-call"},
    }.items():
        assert "restricted" in ana.tool(name, **arguments)[1], name
    assert ana.do("/runs/a-call/rerun")["saga"] == "cart.add"


def test_a_token_for_one_handler_may_call_it_but_not_read_the_entity(holder):
    ana = holder("ana", *EVERY_SCOPE, sagas=["cart.add"])
    assert ana.do("/entities/cart/a/calls", handler="add", input="x")["status"] == "running"

    problem(ana.send_json("/entities/cart/a/calls", handler="hold"), 403, "forbidden", "handler 'hold'")
    assert (
        "'hold'"
        not in problem(ana.send_json("/entities/cart/a/calls", handler="hol"), 403, "forbidden")["detail"]
    )
    problem(ana.get("/entities/cart/a"), 403, "forbidden", "all of that entity's handlers")
    assert ana.read("/entities") == ana.read("/events", type="EntityCalled") == []


def test_an_agent_reads_a_state_but_lists_nothing(holder):
    agent = holder("agent", "work")
    assert agent.read("/entities/cart/a")["state"] == {"items": []}
    problem(agent.get("/entities/cart/a", params={"calls": 1}), 403, "forbidden", "'read'")
    assert "'read'" in agent.tool("list_entities")[1]


def test_starting_a_workflow_takes_the_queues_of_the_steps_that_it_calls(holder):
    near, wide = holder("near", "work", queues=["default"]), holder("wide", "work", queues=["default", "far"])
    problem(near.send_json("/runs", saga="shipping"), 403, "forbidden", "start saga 'shipping'")
    assert (near.do("/runs", saga="quote")["saga"], wide.do("/runs", saga="shipping")["saga"]) == (
        "quote",
        "shipping",
    )
