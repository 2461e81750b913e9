"""Each wait is resumed in place and entered again, and `prove` finds what depends on which."""

import asyncio
import random
import smtplib
import sqlite3
import threading
import time
import uuid
from collections import Counter
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from socketserver import StreamRequestHandler, TCPServer
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from freezegun import freeze_time

from orchestrator import Orchestrator, Saga
from orchestrator.testing import aprove, prove
from tests.helpers import one_step
from tests.testing.fake_services import World, faults_in

MONTH = timedelta(days=30)
child = one_step(lambda ctx: 1)


def failure(saga, **options):
    return World("").failure(saga, **{"check": None, "reset": None} | options)


def test_the_clock_that_steps_read_moves_with_a_wait_and_is_put_back():
    saga, woke = Saga("deliver", input=datetime), []

    @saga.step
    def wait_for_slot(ctx):
        ctx.sleep("slot", ctx.input - datetime.now(UTC))
        woke.append((datetime.now(UTC), datetime.fromtimestamp(time.time(), UTC)))

    def check(status):
        assert all(due <= each <= datetime.now(UTC) for pair in woke for each in pair)
        assert woke or status.status != "completed"

    due = datetime.now(UTC) + MONTH
    proof = prove(saga, due, check=check, reset=woke.clear, scenarios=20)

    assert "1 wait ran both ways" in str(proof)
    assert datetime.now(UTC) < due - timedelta(days=29)


def test_a_clock_that_the_test_has_frozen_stays_so():
    saga = one_step(lambda ctx: ctx.sleep("rest", MONTH) or time.strftime("%Y"))

    with freeze_time("2020-01-01"):
        assert prove(saga, scenarios=1).outcomes == {"completed": 1}


def test_a_branch_on_the_clock_before_a_wait_differs_from_the_record():
    due = datetime.now(UTC) + MONTH

    def remind(ctx):
        if datetime.now(UTC) < due:
            ctx.sleep("until due", due - datetime.now(UTC))

    assert "The record has the sleep 'until due' next, but this pass returns" in failure(one_step(remind))


def test_a_result_that_depends_on_the_way_fails_though_it_has_an_id_in_it():
    def trial(ctx):
        began = datetime.now(UTC)
        ctx.sleep("trial", MONTH)
        return {"id": str(uuid.uuid4()), "days": (datetime.now(UTC) - began).days}

    message = failure(one_step(trial), check=lambda status: None)

    assert "The result of step 'step' at ['days'] is 30 when resumed in place, and 0 when entered" in message
    assert "the time with ctx.now()" in message and "['id']" not in message


def test_a_saga_that_works_only_by_running_again_fails():
    def step(ctx):
        began = time.time()
        ctx.sleep("rest", MONTH)
        return time.time() - began < 60

    message = failure(one_step(step), check=lambda status: status.steps["step"].result)

    assert "It passes only by running again" in message


WAITS = {
    "the wait 'rest'": ("sleep", ("rest", 60)),
    "the wait 'go'": ("wait_for", ("go",)),
    "the wait for children (gather)": ("call", ("child", child)),
}


@pytest.mark.parametrize("has_check", [True, False])
@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("wait", WAITS)
def test_an_effect_before_a_wait_is_found_with_its_wait(wait, is_async, has_check):
    sent, (method, arguments), saga = [], WAITS[wait], Saga("shop")

    def plain(ctx):
        sent.append("mail")
        getattr(ctx, method)(*arguments)

    async def awaiting(ctx):
        sent.append("mail")
        await getattr(ctx, f"a{method}")(*arguments)

    saga.step(lambda ctx: ctx.sleep("innocent", 1), name="first")
    saga.step(awaiting if is_async else plain, name="ask")
    options = {"check": lambda status: len(sent) <= 1, "reset": sent.clear} if has_check else {}

    message = failure(saga, signals={"go": 1}, **options)

    assert f"The code before {wait} of step 'ask' ran again" in message
    assert "Put each effect before that wait in a checkpoint" in message
    assert "The growth of `sent` is 1 when resumed in place, and 2 when entered again." in message
    assert (faults_in(message), "check returns False" in message) == ([], has_check)


def test_an_effect_between_two_waits_is_blamed_on_the_second():
    sent = []
    saga = one_step(lambda ctx: [ctx.sleep("one", 1), sent.append(1), ctx.sleep("two", 1)])

    assert "The code before the wait 'two' of step 'step' ran again" in failure(saga)


def test_an_effect_before_a_wait_in_a_compensation_is_found():
    refunds, saga = [], Saga("shop")
    saga.step(lambda ctx: 1, name="pay").compensate(lambda ctx, _: [refunds.append(1), ctx.sleep("bank", 9)])

    message = failure(saga, check=lambda status: len(refunds) <= 1, reset=refunds.clear)

    assert "The code before the wait 'bank' of the compensation of step 'pay' ran again" in message


def test_an_effect_in_deps_or_in_a_child_is_found_with_no_check():
    @dataclass(slots=True)
    class Bank:
        paid: Counter = field(default_factory=Counter)

    def pay(ctx):
        ctx.deps.paid[ctx.run_id] += 40
        ctx.sleep("clear", 60)

    saga, payment = Saga("shop"), one_step(pay)
    saga.step(lambda ctx: ctx.call("pay", payment), name="order")

    message = failure(saga, app=Orchestrator(deps=Bank()))

    assert "is 40 when resumed in place, and 80 when entered again" in message
    assert "the wait 'clear' of step 'step' in child saga 'saga' ran again" in message


def test_an_effect_that_check_accepts_is_only_mentioned():
    looks = []
    saga = one_step(lambda ctx: [looks.append(1), ctx.sleep("rest", 1)])

    proof = prove(saga, check=lambda status: None, scenarios=5)

    assert "repeats, which check accepts. The growth of `looks` is 1 when resumed in place" in str(proof)


@pytest.mark.parametrize("resets", [True, False])
def test_idempotent_code_and_values_drawn_by_chance_raise_no_alarm(resets):
    held, seen, calls, sent, last = {}, set(), [], [], {}

    def step(ctx):
        held[ctx.idempotency_key] = 40
        seen.add("customer")
        calls.append(("charge", {"key": ctx.idempotency_key}))
        last["at"] = int(time.time())
        ctx.checkpoint("mail", lambda: sent.append(1))
        began = ctx.now()
        ctx.sleep("rest", MONTH)
        return [ctx.run_id, random.random() < 0.5, str(uuid.uuid4()), (ctx.now() - began).days, len(held)]

    def reset():
        for each in (held, seen, calls, sent, last):
            each.clear()

    proof = prove(one_step(step), reset=reset if resets else None, scenarios=20)

    assert "1 wait ran both ways" in str(proof) and "repeats" not in str(proof)


def test_what_the_engine_makes_once_is_the_same_both_ways_with_every_kind_of_wait():
    app, saga = Orchestrator(), Saga("shop")

    @saga.step
    def take(ctx):
        stock = ctx.facts.update("stock", lambda left: (left or 10) - 1).value
        ctx.emit("Sold")
        with suppress(TimeoutError):
            ctx.wait_for("never", timeout=60)
        inner = ctx.checkpoint("asked", lambda: ctx.wait_for("go"))
        winner = ctx.first([ctx.spawn(name, child) for name in "ab"])
        return [stock, inner, winner, ctx.wait_for_fact("price").value]

    saga.step(
        lambda ctx: [ctx.sleep("late", MONTH), ctx.facts.put("price", 7, expected_version=0)][0],
        name="set",
        after=[],
    )

    def check(status):
        assert status.steps["take"].result == [9, "yes", 1, 7]
        assert (app.facts.get("stock").value, len(app.events(type="Sold"))) == (9, 1)

    proof = prove(saga, app=app, check=check, signals={"go": "yes"}, scenarios=1)

    assert "5 waits ran both ways" in str(proof) and "repeats" not in str(proof)


def test_a_mail_before_a_wait_is_found():
    class Handler(StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220\r\n")
            for line in self.rfile:
                if line.lower() == b"data\r\n":
                    self.wfile.write(b"354\r\n")
                    list(iter(self.rfile.readline, b".\r\n"))
                self.wfile.write(b"250\r\n")

    def step(ctx):
        with closing(smtplib.SMTP(*server.server_address, local_hostname="test")) as mail:
            mail.sendmail("shop@example.com", "you@example.com", "Data is attached.")
        ctx.sleep("rest", 1)

    with TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            assert "mails sent is 1 when resumed in place, and 2 when" in failure(one_step(step))
        finally:
            server.shutdown()


@pytest.fixture
def send():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(204)
            self.end_headers()

        do_PUT = do_POST

        def log_message(self, *_):
            pass

    def send(method, body="{}", **headers):
        url = f"http://127.0.0.1:{server.server_port}/mail"
        build_opener(ProxyHandler({})).open(Request(url, body.encode(), headers, method=method)).close()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield send
        server.shutdown()


@pytest.mark.parametrize(
    ("request_of", "repeats"),
    [
        (lambda ctx: {"method": "POST"}, True),
        (lambda ctx: {"method": "POST", "Idempotency-Key": str(uuid.uuid4())}, True),
        (lambda ctx: {"method": "POST", "Idempotency-Key": ctx.run_id}, False),
        (lambda ctx: {"method": "POST", "body": ctx.idempotency_key}, False),
        (lambda ctx: {"method": "PUT"}, False),
    ],
)
def test_a_request_before_a_wait_is_found_unless_it_is_idempotent(send, request_of, repeats):
    saga = one_step(lambda ctx: [send(**request_of(ctx)), ctx.sleep("rest", 1)])

    if repeats:
        assert "POST requests to /mail is 1 when resumed in place, and 2 when" in failure(saga)
    else:
        assert "1 wait ran both ways" in str(prove(saga, scenarios=3))


@pytest.mark.parametrize("is_async", [False, True])
def test_many_items_stay_at_their_waits_at_once(is_async):
    entered = Counter()

    def plain(ctx):
        entered[ctx.item] += 1
        ctx.sleep("rest", 100 - ctx.item)

    async def awaiting(ctx):
        entered[ctx.item] += 1
        await ctx.asleep("rest", 100 - ctx.item)

    saga, counts = one_step(awaiting if is_async else plain, each=lambda ctx: range(40)), []

    prove(saga, check=lambda status: counts.append({*entered.values()}), reset=entered.clear, scenarios=1)

    assert counts == [{2}, {1}]


def test_a_step_that_stays_keeps_the_calling_thread_and_is_unwound_if_the_run_turns_back():
    depth, saga = [], Saga("shop")

    def hold(ctx):
        depth.append(database.execute("SELECT 1").fetchone())
        try:
            ctx.wait_for("never")
        finally:
            depth.pop()

    def give_up(ctx):
        ctx.wait_for("reply", timeout=60)

    saga.step(hold).compensate(lambda ctx, result: depth.pop() if depth else None)
    saga.step(give_up, after=[])

    with closing(sqlite3.connect(":memory:")) as database:
        proof = prove(saga, check=lambda status: not depth, scenarios=1)

    assert proof.outcomes == {"compensated": 1} and "1 wait ran both ways" in str(proof)


def test_a_wait_with_work_beside_it_runs_both_ways():
    async def step(ctx):
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.acheckpoint("tool", lambda: asyncio.sleep(0.001)))
            group.create_task(ctx.asleep("rest", 60))

    assert "1 wait ran both ways" in str(prove(one_step(step), scenarios=1))


@pytest.mark.parametrize("kind", [threading.Lock, threading.Semaphore, asyncio.Lock, asyncio.Semaphore])
def test_steps_that_hold_a_lock_through_a_wait_are_only_entered_again(kind):
    lock = kind()

    def plain(ctx):
        with lock:
            ctx.sleep("rest", 60)

    async def awaiting(ctx):
        async with lock:
            await ctx.asleep("rest", 60)

    saga = one_step(plain if hasattr(lock, "__enter__") else awaiting, each=lambda ctx: [1, 2])

    assert "going on in place from the wait 'rest' of step 'step'" in prove(saga, scenarios=5).left_out


def test_a_lock_that_is_free_at_the_wait_does_not_hide_an_effect():
    lock, sent = threading.Lock(), []

    def step(ctx):
        with lock:
            sent.append(1)
        ctx.sleep("rest", 60)

    assert "ran again" in failure(one_step(step))
    assert "going on in place from" in str(prove(one_step(step), in_place=False, scenarios=1))


def test_a_world_that_is_not_reset_is_not_blamed_on_a_wait():
    world = World("a")
    saga = world.saga("a")
    saga.step(lambda ctx: ctx.sleep("rest", 60), name="rest")

    with pytest.raises(AssertionError, match="There is no reset=") as raised:
        world.prove(saga, reset=None)

    assert "ran again" not in str(raised.value)


def test_another_log_in_the_process_keeps_its_time():
    with Orchestrator(":memory:") as other:
        waiting = other.start(one_step(lambda ctx: ctx.sleep("rest", 3_600)))
        other.drain()

        prove(
            one_step(lambda ctx: ctx.sleep("rest", MONTH)), check=lambda _: other.drain() or None, scenarios=1
        )

        assert waiting.status().status == "running"


def test_proofs_that_run_at_once_each_have_their_own_time():
    def saga_of(days):
        async def step(ctx):
            began = await ctx.acheckpoint("began", time.time)
            await ctx.asleep("rest", timedelta(days=days))
            return round((time.time() - began) / 86_400)

        return one_step(step)

    async def main():
        def check(days):
            return lambda status: status.steps["step"].result in (days, None)

        return await asyncio.gather(*(aprove(saga_of(n), check=check(n), scenarios=10) for n in (3, 50)))

    assert [proof.scenarios for proof in asyncio.run(main())] == [10, 10]
