"""Sound sagas pass, with every feature. And what `prove` says, and refuses."""

import asyncio
import os
import re
import shlex
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import pytest
from sqlalchemy import text

from orchestrator import (
    Breaker,
    InvalidInput,
    NotFound,
    Orchestrator,
    Permanent,
    Queue,
    Retry,
    RetryAfter,
    Saga,
)
from orchestrator.testing import aprove, prove
from tests.helpers import declined, one_step, write
from tests.testing.fake_services import World, faults_in


def test_it_says_what_it_ran_and_left_out(capsys):
    world, resets = World("ab"), []

    proof = world.prove(world.saga("ab"), reset=lambda: resets.append(world.reset()))

    assert proof.scenarios == len(resets) == len(world.statuses) == len({each.id for each in world.statuses})
    assert proof.outcomes == Counter(each.status for each in world.statuses)
    # Eight for each step. Five for each compensation: with a result, with None, and of a late result.
    assert f"passed {proof.scenarios} scenarios: no fault, {2 * 8 + 2 * 5 * 3} single faults and " in str(
        proof
    )
    assert (proof.sampled, capsys.readouterr().out) == (False, f"{proof}\n")
    assert "three faults at once" in proof.left_out[-1]
    assert list(Path().iterdir()) == []


def test_a_saga_too_large_for_the_limit_is_sampled_from_a_seed():
    world = World("abcdef")
    saga = world.saga("abcdef")

    def tried(seed):
        world.statuses.clear()
        proof = world.prove(saga, scenarios=30, seed=seed)
        assert (proof.scenarios, proof.sampled, proof.seed) == (30, True, seed)
        assert f"limit of 30, so scenarios were sampled from seed {seed}" in proof.left_out[0]
        return [(each.status, each.version) for each in world.statuses]

    assert tried(1) == tried(1) != tried(2)


def test_the_limit_that_it_names_runs_all_pairs():
    world = World("a")
    saga = world.saga("a")

    enough = int(re.search(r"scenarios=(\d+) runs all", str(world.prove(saga, scenarios=30)))[1])

    assert [world.prove(saga, scenarios=each).sampled for each in (enough - 1, enough)] == [True, False]


def test_a_sample_has_faults_in_steps_with_few_items_and_in_compensations():
    world, undone = World(["many"] * 40 + ["one"]), Counter()
    saga = world.saga(["many"], each=lambda ctx: range(40))

    @saga.step(world.take, name="one").compensate
    def undo(ctx, result):
        undone[ctx.idempotency_key] += 1
        if undone[ctx.idempotency_key] > 1:
            world.held["twice"] = "twice"
        world.give_back(ctx, result)

    assert "the compensation of step 'one'" in faults_in(world.failure(saga, scenarios=60))[-1].lower()


def test_every_kind_of_step_passes_in_simulated_time():
    world, saga, child = (
        World(["async", "call", "in", "item", "item", "rest"]),
        Saga("shop", timeout=10**7),
        Saga("child"),
    )
    world.sound_step(child, "in")

    async def later(ctx):
        await ctx.athrottle("slow", "1/h")
        return world.take(ctx)

    def rest(ctx):
        ctx.sleep("a week", 7 * 86_400)
        if not ctx.checkpoint("asked", lambda: False) and ctx.fence % 2:
            raise RetryAfter(3_600, scope="queue")
        return [ctx.wait_for("approve"), world.take(ctx)]

    saga.step(later, name="async", queue="rated", retry=Retry(initial_delay=3_600)).compensate(
        world.give_back
    )
    world.sound_step(
        saga, "item", each=lambda ctx: [1, 2], requires=["gpu"], key=lambda ctx: "same", queue="rated"
    )
    saga.step(lambda ctx: None, name="optional", after=[], on_failure="skip", breaker=Breaker("b", 1, 60))
    saga.step(lambda ctx: 1, name="guessed", on_failure=lambda ctx, error: 2)
    saga.step(lambda ctx: None, name="never", when=lambda ctx: False)
    saga.step(lambda ctx: [ctx.call("child", child), world.take(ctx)], name="call").compensate(
        world.give_back
    )
    saga.remote("agent", compensate=True)
    saga.step(rest, when=lambda ctx: ctx.result("agent") == 7).compensate(world.give_back)
    saga.on_end(lambda ctx, status: None)
    app = Orchestrator(queues=[Queue("rated", rate="1/m", per_key=1)])

    proof = world.prove(
        saga, app=app, signals={"approve": "yes", "typo": 1}, remote={"agent": 7, "agnt": 1}, scenarios=90
    )

    assert world.statuses[0].error is None
    assert proof.outcomes.keys() == {"completed", "compensated", "cancelled"}
    assert world.statuses[0].steps["rest"].result[0] == "yes"
    for words in (
        "no scenario reached: 'never'",
        "external agents do in 'agent'",
        "waited for: 'typo'",
        "asked for: 'agnt'",
    ):
        assert words in str(proof)


@pytest.mark.parametrize("options", [{"pivot": True}, {"on_failure": "escalate"}])
def test_a_person_retries_what_a_fault_has_escalated(options):
    world = World("abc")
    saga = world.saga("a")
    world.sound_step(saga, "b", retry=Retry(max_attempts=1), **options)
    world.sound_step(saga, "c", retry=Retry(max_attempts=1_000_000))

    @contextmanager
    def wrapping(ctx):
        try:
            yield
        except Exception as error:
            raise ConnectionError from error

    proof = world.prove(
        saga, scenarios=80, app=Orchestrator(middleware=[wrapping] if "pivot" in options else [])
    )

    assert proof.outcomes.keys() == {"completed", "compensated", "cancelled"}
    assert "an operator had to retry" in str(proof)


def test_listed_signals_go_once_each_and_in_order():
    saga = one_step(lambda ctx: [ctx.wait_for("s", name="1"), ctx.wait_for("s", name="2")])
    results = []

    prove(saga, None, check=results.append, signals=[("s", 1), ("s", 2)], scenarios=1)

    assert results[0].steps["step"].result == [1, 2]
    with pytest.raises(
        AssertionError, match=r"no fault injected[^$]*waits for signal 's'. Give a \(name, payload\) pair"
    ):
        prove(saga, None, check=results.append, signals={"s": 1})


def test_a_run_that_goes_on_for_ever_is_reported(monkeypatch):
    monkeypatch.setattr("orchestrator.testing.fault_injection.scenario_runner.MAX_EXECUTIONS", 100)

    def again(ctx):
        raise RetryAfter(1)

    with pytest.raises(AssertionError, match=r"The run never ends[^$]*\(\d+ lines left out\)"):
        prove(one_step(again), None, check=lambda status: None)


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_an_application_lends_its_deps_and_tables_and_keeps_its_own_log(make_app, sql, url):
    sql("CREATE TABLE paid (key TEXT)")
    world, entered, saga = World(""), [], Saga("shop")
    paid = f"{url.partition('schema=')[2] or 'main'}.paid"
    sql_of = {"do": f"INSERT INTO {paid} VALUES (:key)", "undo": f"DELETE FROM {paid} WHERE key = :key"}

    def write_row(ctx, *_):
        assert (ctx.deps, ctx.facts.get("open").value) == ("deps", True)
        ctx.transaction(
            "row", lambda session: session.execute(text(sql_of[ctx.role]), {"key": ctx.forward_key})
        )

    @contextmanager
    def lifespan():
        entered.append("in")
        yield "deps"
        entered.append("out")

    def reset():
        sql("DELETE FROM paid")
        app.facts.put("open", True, expected_version=0)

    def check(status):
        assert len(sql("SELECT * FROM paid")) == (status.status == "completed")
        assert [each.id for each in app.runs()] == [status.id]

    saga.step(write_row).compensate(write_row)
    app = make_app(saga, lifespan=lifespan)
    own = app.enqueue("untouched")

    proof = world.prove("shop", app=app, check=check, reset=reset, scenarios=25)

    assert (entered, proof.outcomes["completed"] > 1) == (["in", "out"], True)
    assert ([each.id for each in app.runs()], app.facts.get("open").version) == ([own.id], 0)


def test_middleware_sees_injected_failures_and_is_restored_after_one():
    seen = []

    @contextmanager
    def watching(ctx):
        try:
            yield
        except Exception as error:
            seen.append(str(error))
            raise

    with Orchestrator("own.db", middleware=[watching]) as app:
        with pytest.raises(AssertionError):
            prove(one_step(lambda ctx: 1), None, app=app, check=lambda status: status.status == "completed")

        assert seen[:2] == ["before its effect", "after its effect"]
        assert app.run(one_step(lambda ctx: 2)).result() == 2
        assert Path("own.db").exists()


def test_its_twin_runs_async_code_on_the_callers_loop():
    loops = set()

    async def note(*_):
        loops.add(asyncio.get_running_loop())

    @asynccontextmanager
    async def lifespan():
        yield await note()

    async def main():
        proof = await aprove(
            one_step(note), None, check=note, reset=note, app=Orchestrator(lifespan=lifespan)
        )
        assert (loops, proof.scenarios > 10) == ({asyncio.get_running_loop()}, True)

    asyncio.run(main())


@pytest.mark.parametrize(
    ("check", "words"),
    [
        (lambda status: {}["x"], "check raises KeyError: 'x'"),
        (lambda status: pytest.fail("no\x1b[2J"), r"check raises Failed: no\x1b[2J"),
        (lambda status: False, "check returns False"),
    ],
)
def test_a_check_that_fails_without_a_fault_is_reported_as_such(check, words):
    message = World("").failure(one_step(lambda ctx: 1), check=check)

    assert message.startswith("Saga 'saga' fails with no fault injected")
    assert words in message


def test_a_run_that_never_completes_is_no_proof_of_the_rest():
    world = World("")
    saga = one_step(declined)
    world.sound_step(saga, "next")

    assert world.prove(saga).left_out[:2] == [
        "the way to completion: with no fault, the run is compensated (Permanent in 'step': declined)",
        "steps that no scenario reached: 'next'",
    ]


def test_an_error_without_a_message_is_named_by_its_type():
    def refuse(ctx):
        raise Permanent

    assert World("").prove(one_step(refuse)).left_out[0].endswith("compensated (Permanent in 'step')")


def test_a_saga_that_never_works_passes_only_with_a_warning():
    with pytest.warns(
        UserWarning, match="says little: with no fault, the run is compensated .AttributeError"
    ) as said:
        World("").prove(one_step(lambda ctx: ctx.idempotency_kye))

    assert said.pop(UserWarning).filename.endswith("fake_services.py")


@pytest.mark.parametrize("is_async", [False, True])
def test_a_step_that_really_outlasts_its_timeout_fails(is_async):
    async def for_ever(ctx):
        await asyncio.Event().wait()

    step = for_ever if is_async else lambda ctx: time.sleep(0.02)
    saga, statuses = one_step(step, timeout=0.01, on_failure="skip"), []

    prove(saga, None, check=statuses.append, scenarios=1)

    assert (statuses[0].steps["step"].attempts, statuses[0].steps["step"].error.type) == (3, "TimeoutError")


def test_a_cancelled_twin_stops_and_gives_its_application_back():
    app, checked = Orchestrator("own.db"), []

    async def main():
        async def check(status):
            checked.append(proving.cancel())
            await asyncio.sleep(0.01)

        proving = asyncio.create_task(aprove(one_step(lambda ctx: 1), None, check=check, app=app))
        await asyncio.wait([proving])
        return proving.cancelled()

    assert (asyncio.run(main()), len(checked), app.runs()) == (True, 1, [])


def test_a_wait_that_times_out_is_not_blamed_on_the_checkpoint_before_it():
    saga = one_step(lambda ctx: [ctx.checkpoint("asked", lambda: 1), ctx.wait_for("never", timeout=60)])

    assert World("").prove(saga).outcomes.keys() == {"compensated", "cancelled"}


def test_a_world_that_is_not_reset_is_noticed():
    asked = []
    saga = one_step(lambda ctx: 1, when=lambda ctx: not asked and not asked.append(1))

    assert "Does reset() reset all?" in str(prove(saga, None, check=lambda status: None))
    with pytest.raises(AssertionError, match="There is no reset="):
        (world := World("a")).prove(world.saga("a"), reset=None)


def test_an_interrupt_in_a_step_ends_the_proof_and_leaves_no_thread():
    async def interrupted(ctx):
        pass

    def step(ctx):
        raise KeyboardInterrupt

    saga, before = one_step(interrupted), set(threading.enumerate())
    saga.step(step, name="second")

    with pytest.raises(KeyboardInterrupt):
        prove(saga, None, check=lambda status: None)
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"check": True}, InvalidInput, "check must be a function"),
        ({"reset": {}}, InvalidInput, "reset a function"),
        ({"app": "shop.db"}, InvalidInput, "app must be an Orchestrator"),
        ({"budget": 0}, InvalidInput, "budget must be a whole number"),
        ({"seed": "x"}, InvalidInput, "seed must be"),
        ({"signals": ["approve"]}, InvalidInput, "signals must map names to payloads"),
        ({"signals": {"s": object()}}, InvalidInput, "payload of signal 's'"),
        ({"remote": ["x"]}, InvalidInput, "remote must map"),
        ({"input": "seven"}, InvalidInput, "The input"),
        ({"saga": "shop"}, NotFound, "no saga named 'shop'"),
        ({"replay": "dies step"}, InvalidInput, "is not a scenario"),
        ({"replay": "other: dies step"}, InvalidInput, "not of saga 'saga'"),
        ({"replay": "saga: die step"}, InvalidInput, "Did you mean 'dies'"),
        ({"replay": "saga: dies stp"}, InvalidInput, "never came to 'dies stp'.*Did you mean 'step'"),
    ],
)
def test_bad_arguments(options, error, words):
    saga = one_step(lambda ctx: 1, saga={"input": int})

    with pytest.raises(error, match=words):
        prove(**{"saga": saga, "input": 7, "check": lambda status: None} | options)


@pytest.mark.skipif(os.name != "posix", reason="needs a POSIX shell")
def test_the_last_line_is_a_command_that_replays_the_failure(monkeypatch):
    write(
        "it's.py",
        """
        from orchestrator import Saga
        from orchestrator.testing import prove

        fine, shop, paid = Saga("shop"), Saga("shop"), []
        fine.step(lambda ctx: 1, name="look")
        shop.step(lambda ctx: paid.append(1), name="pay")
        print("others:", prove(fine, None, check=lambda status: None).scenarios > 1)
        prove(shop, None, check=lambda status: print("checked") or len(paid) < 2, reset=paid.clear)
        """,
    )
    monkeypatch.delenv("PYTEST_CURRENT_TEST")
    first = subprocess.run([sys.executable, "it's.py"], capture_output=True, text=True)
    line = first.stderr.splitlines()[-1].removeprefix("Replay: ")

    again = subprocess.run(line, shell=True, capture_output=True, text=True)

    assert shlex.split(line)[0] == "ORCHESTRATOR_REPLAY=shop: dies pay"
    assert (again.stdout.count("checked"), "others: True" in again.stdout) == (1, True)
    assert faults_in(again.stderr) == faults_in(first.stderr) != []
