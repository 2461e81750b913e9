"""Output streams: live chunks, cursors, retractions, and passes that write their chunks again."""

import asyncio
import random
import threading
from contextlib import suppress

import pytest
from pydantic import BaseModel

from orchestrator import (
    InvalidInput,
    LimitExceeded,
    NotFound,
    Permanent,
    Retry,
    RetryAfter,
    StepFailed,
    step,
    workflow,
)
from orchestrator.events.decoding import decode
from orchestrator.queries import chunks as chunk_queries
from orchestrator.rules import chunks as chunk_rules
from tests.conformance.booking import drain_elsewhere
from tests.helpers import PATIENCE_S, agrees_with_its_log, drained, eventually, one_step, types

AT_ONCE = Retry(initial_delay=0)


def applied(chunks, held=()):
    held = list(held)
    for chunk in chunks:
        del held[len(held) - chunk.retracted :]
        held.append(chunk.value)
    return held


def values(run, name="output"):
    agrees_with_its_log(run)
    return applied(run.stream(name, timeout=PATIENCE_S))


def until_written(run):
    """Lets a step make sure that its chunks are in the log before it goes on."""
    count = types(run).count("ChunksWritten")
    return lambda: eventually(lambda: types(run).count("ChunksWritten") > count)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_reader_in_another_application_gets_each_chunk_while_the_step_runs(make_app, is_async):
    has_read = threading.Semaphore(0)

    def speak(ctx):
        for word in ("Your", " refund", " is on its way"):
            ctx.stream().write(word)
            assert has_read.acquire(timeout=PATIENCE_S)

    def noted(chunk):
        has_read.release()
        return chunk.value

    async def read(run):
        return [noted(each) async for each in run.astream(timeout=PATIENCE_S)]

    app = make_app(saga := one_step(speak, retry=Retry(max_attempts=1)))
    with app.worker():
        run = make_app().get(app.start(saga).id)
        got = asyncio.run(read(run)) if is_async else [noted(each) for each in run.stream(timeout=PATIENCE_S)]
    assert ("".join(got), run.status().status) == ("Your refund is on its way", "completed")


def test_a_live_reader_is_told_to_drop_a_failed_attempt_and_a_late_one_never_sees_it(app):
    has_read = threading.Event()

    def speak(ctx):
        for word in ("Yes", " your") if ctx.attempt == 1 else ("Your", " refund", " is denied"):
            ctx.stream().write(word)
        if ctx.attempt == 1:
            assert has_read.wait(PATIENCE_S)
            raise ConnectionError

    run, live = app.start(one_step(speak, retry=AT_ONCE)), []
    with app.worker():
        for chunk in run.stream(timeout=PATIENCE_S):
            live.append(chunk)
            if len(live) == 2:
                has_read.set()
    assert [(each.value, each.retracted) for each in live][:3] == [("Yes", 0), (" your", 0), ("Your", 2)]
    assert "".join(applied(live)) == "".join(each.value for each in run.stream()) == "Your refund is denied"
    for count in range(1, len(live) + 1):
        assert applied(run.stream(after=live[count - 1].cursor), applied(live[:count])) == applied(live)


def test_a_step_that_fails_for_good_leaves_nothing_and_its_workflow_keeps_its_own(app):
    has_read = threading.Event()

    @step
    def speak(ctx):
        ctx.stream().write("Yes")
        ctx.checkpoint("half", lambda: None)
        assert has_read.wait(PATIENCE_S)
        raise Permanent("no")

    @workflow
    def support(ctx):
        ctx.stream().write("Thinking. ")
        speak(ctx)

    run, live = app.start(support), []
    with app.worker():
        for chunk in run.stream(timeout=PATIENCE_S):
            live.append(chunk)
            if chunk.value == "Yes":
                has_read.set()
    assert [(each.value, each.retracted) for each in live] == [("Thinking. ", 0), ("Yes", 0), ("", 1)]
    assert values(run) == ["Thinking. "]


@pytest.mark.parametrize("as_workflow", [False, True])
def test_a_function_that_runs_again_repeats_no_chunk(make_app, as_workflow):
    failures = [ConnectionError(), RetryAfter(0)]

    def talk(ctx):
        out = ctx.stream()

        def model():
            out.write(f"try {len(failures)}")
            if failures:
                raise failures.pop()

        out.write("a")
        ctx.checkpoint("first", lambda: out.write("b"))
        try:
            ctx.wait_for("go")
        finally:
            out.write("c")
        ctx.checkpoint("second", model)
        out.write("d")

    saga = workflow(talk) if as_workflow else one_step(talk, retry=AT_ONCE)
    run = drained(make_app(), saga)
    run.signal("go")
    eventually(lambda: drain_elsewhere(make_app, saga) or run.status().ended_at)
    assert values(run) == ["a", "b", "c", "try 0", "d"]


def test_a_later_pass_that_writes_something_else_replaces_it(app):
    texts = iter(["Yes", "No"])

    def speak(ctx):
        for word in ("So: ", next(texts), "."):
            ctx.stream().write(word)
        ctx.wait_for("go")

    run = drained(app, one_step(speak))
    before = [chunk for _, chunk in zip(range(3), run.stream(), strict=False)]
    run.signal("go")
    app.drain()
    after = list(run.stream(after=before[-1].cursor))
    assert [(each.value, each.retracted) for each in after] == [("No", 2), (".", 0)]


def test_a_caught_failure_of_a_checkpoint_retracts_its_chunks(app):
    async def model(ctx, run, text):
        wait = until_written(run)
        ctx.stream().write(text)
        await asyncio.to_thread(wait)
        if text == "cut":
            raise ConnectionError

    @workflow
    async def answer(ctx):
        run = app.get(ctx.run_id)
        for text in ("cut", "whole"):
            with suppress(ConnectionError):
                await ctx.acheckpoint("model", lambda text=text: model(ctx, run, text))

    run = app.run(answer)
    assert (values(run), types(run).count("ChunksRetracted")) == (["whole"], 1)


def test_any_cursor_of_alternating_writers_resumes_to_the_same_text(app):
    """Every reader that there could have been, at every version, ends with the chunks that remain."""
    chance = random.Random(7)

    @step(retry=Retry(max_attempts=2, initial_delay=0))
    def speak(ctx, name: str):
        for index in range(3):
            ctx.stream().write(f"{name}{ctx.attempt}{index}")
            ctx.stream("other").write(index)
            ctx.spend("nothing", 0)
        if name == "c" or (ctx.attempt == 1 and chance.random() < 0.8):
            raise ConnectionError

    @workflow
    def chorus(ctx):
        for handle in [speak.start(ctx, name) for name in "abcd"]:
            with suppress(StepFailed):
                ctx.gather([handle])

    run = app.run(chorus)
    final, records = values(run), app._runtime.log_reader.history(f"run:{run.id}")
    assert sorted(each[::2] for each in final) == [name + index for name in "abd" for index in "012"]
    assert any(each.type == "ChunksRetracted" and decode(each).name == "output" for each in records)
    for version in range(1, len(records), 3):
        then = chunk_queries.page_after(chunk_queries.Cursor(), "output", records[:version], None).chunks
        for count in range(1, len(then) + 1, 2):
            resumed = applied(run.stream(after=then[count - 1].cursor), applied(then[:count]))
            assert resumed in (final, [*final, ""])


def test_chunks_share_events_keep_their_types_and_outlast_compaction(make_app, tmp_path):
    class Line(BaseModel):
        number: int

    def speak(ctx):
        for number in range(500):
            ctx.stream("lines").write(Line(number=number))

    app = make_app(archive=tmp_path / "archive")
    run = app.run(one_step(speak))
    assert types(run).count("ChunksWritten") < 100
    cursor = list(run.stream("lines"))[497].cursor
    app.compact(0)
    assert [each.value for each in run.stream("lines", cursor, type=Line)] == [
        Line(number=498),
        Line(number=499),
    ]
    assert (len(values(run, "lines")), values(run), app.verify().ok) == (500, [], True)


def test_bad_input_is_refused_with_its_cause(app, monkeypatch):
    def error_of(write):
        run = app.run(one_step(write, name=f"saga {len(app.runs())}"))
        assert run.status().steps["step"].attempts == 1
        return str(run.status().error)

    assert "limit of 1,048,576 bytes" in error_of(lambda ctx: ctx.stream().write("x" * 2**20))
    assert "A chunk of stream 'output'" in error_of(lambda ctx: ctx.stream().write(object()))
    assert "100 streams" in error_of(lambda ctx: [ctx.stream(str(each)).write(1) for each in range(101)])
    monkeypatch.setattr(chunk_rules, "MAX_STREAM_CHUNKS", 3)
    assert "limit of 3 chunks" in error_of(lambda ctx: [ctx.stream().write(each) for each in range(4)])

    run = app.start(one_step(lambda ctx: None))
    for error, words, call in [
        (InvalidInput, "`cursor` of a chunk", lambda: run.stream(after="7")),
        (InvalidInput, "is not from run", lambda: next(run.stream(after="99-99-1"))),
        (InvalidInput, "stream's name", lambda: run.stream("")),
        (TimeoutError, "nothing more", lambda: next(run.stream(timeout=0.01))),
        (LimitExceeded, "at most 86,400", lambda: run.stream_link(expires=90_000)),
        (NotFound, "'nobody'", lambda: next(type(run)(app._runtime, "nobody").stream())),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_chunks_keep_their_order_around_calls_while_another_task_commits(app):
    @step
    async def echo(ctx, number: int):
        ctx.stream().write(number)

    @workflow
    async def talk(ctx):
        async def speak():
            for number in range(0, 60, 2):
                ctx.stream().write(number)
                await echo(ctx, number + 1)

        async def store():
            for number in range(100):
                await ctx.acheckpoint(str(number), lambda: None)

        await asyncio.gather(speak(), store())

    assert values(app.run(talk)) == list(range(60))
