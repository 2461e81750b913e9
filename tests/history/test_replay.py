from dataclasses import astuple
from datetime import UTC, datetime, timedelta

import pytest

from orchestrator import InvalidInput, Retry, Saga
from tests.helpers import chain, declined, drained, one_step, recording
from tests.maintenance.sample_database import order


def test_each_frame_has_what_its_event_changed_and_a_difference_sums_them_up(app, clock):
    run = app.start(one_step(lambda ctx: 1 / (ctx.attempt - 1), retry=Retry(initial_delay=60, jitter=False)))
    app.drain()
    failed_at = datetime.now(UTC)
    clock.tick(60)
    app.drain()

    frames = run.frames(after=3, until=5)
    error = "ZeroDivisionError: division by zero"
    assert [(each.event.type, [astuple(change)[3:] for change in each.changes]) for each in frames] == [
        (
            "TaskFailed",
            [
                ("status", "running", "delayed"),
                ("owner", frames[0].event.actor, None),
                ("error", None, error),
            ],
        ),
        ("TaskDue", [("status", "delayed", "ready")]),
    ]
    assert {(each.step, each.field): (each.before, each.after) for each in run.diff(failed_at)} == {
        (None, "status"): ("running", "completed"),
        ("step", "status"): ("delayed", "completed"),
        ("step", "attempts"): (1, 2),
        ("step", "owner"): (None, run.events()[-1].actor),
        ("step", "result"): (None, 1),
        ("step", "error"): (error, None),
    }
    assert (run.diff(4, failed_at), [each.event for each in run.frames()]) == ([], run.events())


@pytest.mark.parametrize("compacted", [False, True])
def test_the_system_at_a_time_has_what_was_queued_and_who_held_what(make_app, clock, compacted):
    hooked = one_step(lambda ctx: 1, name="hooked")
    hooked.on_end(lambda ctx, status: ctx.sleep("nap", 25))
    app, times = make_app(hooked), []

    def mark():
        times.append(datetime.now(UTC))
        clock.tick(10)

    drained(app, hooked, id="hooked")
    for name in ("first", "second"):
        app.enqueue("job", id=name, queue="jobs")
    held = app.claim("jobs", worker="ana", lease=100)
    app.pause("jobs")
    mark()
    app.resume("jobs")
    held.complete()
    held = app.claim("jobs", worker="ben", lease=100)
    mark()
    held.fail("no", permanent=True)
    clock.tick(10)
    app.drain()
    mark()
    assert app.compact(0 if compacted else 3_600).runs == 3 * compacted

    first, second, third = map(make_app().replay, times)
    assert (first.runs, second.runs) == ({"completed": 1, "running": 2}, {"completed": 2, "running": 1})
    assert list(map(astuple, first.queues)) == [
        ("default", False, 0, 0, 1, 0, 0),
        ("jobs", True, 1, 1, 0, 0, 0),
    ]
    assert [[(task.run_id, task.worker) for task in each.held] for each in (first, second)] == [
        [("first", "ana")],
        [("second", "ben")],
    ]
    assert [(task.run_id, task.status) for task in first.queued] == [
        ("second", "ready"),
        ("hooked", "delayed"),
    ]
    assert list(map(astuple, second.workers)) == [("ana", "alive", 0, None), ("ben", "alive", 1, None)]
    assert (third.runs, third.queues, third.held) == ({"completed": 2, "compensated": 1}, [], [])
    assert app.replay(times[0] - timedelta(seconds=1)).runs == {}
    with pytest.raises(InvalidInput, match="outside the years"):
        app.replay(datetime.max.replace(tzinfo=UTC))
    assert len(app.replay(times[0], limit=1).queued) == 1
    with pytest.raises(InvalidInput, match="ambiguous"):
        app.replay(datetime(2026, 3, 1, 9))


@pytest.mark.parametrize("compacted", [False, True])
def test_events_are_filtered_by_type_worker_step_time_and_label(make_app, clock, monkeypatch, compacted):
    monkeypatch.setattr("orchestrator.history.search._SCAN_POSITIONS", 4)
    odd = "100%_\"é'\\"
    saga = recording([], chain(["a", odd]))
    saga.step(lambda ctx: ctx.emit("Sold", {"step": "a", "worker": odd}), name="sell")
    app = make_app(saga)
    for name in ("early", odd):
        app.start(saga, id=name, labels={"who": name})
        app.work(until_idle=True, name=name)
        clock.tick(100)
    everything = app.events()
    app.compact(0 if compacted else 3_600)

    def check(keep, **filters):
        wanted = list(filter(keep, everything))
        found = app.events(archived=True, **filters)
        assert wanted == [event for event in found if event.actor != "compaction"] != []
        assert app.events(archived=True, after=found[0].position, limit=2, **filters) == found[1:3]

    middle = datetime(2026, 3, 1, 9, 1, tzinfo=UTC)
    check(lambda event: event.type in ("RunEnded", "Sold"), type=["RunEnded", "Sold"])
    check(lambda event: event.actor == odd, worker=odd)
    check(lambda event: event.data.get("step") == odd, step=odd)
    check(lambda event: event.data.get("step") == "a" and not event.emitted, step="a")
    check(lambda event: event.at > middle, since=150)
    check(lambda event: event.at < middle, until=middle)
    check(lambda event: event.stream == f"run:{odd}", labels={"who": odd})
    check(
        lambda event: (event.type, event.actor) == ("TaskClaimed", "early"),
        type="TaskClaimed",
        worker="early",
    )
    with pytest.raises(InvalidInput, match="nothing could match"):
        app.events(since=10, until=20)
    assert [event.version for event in app.get("early").events(step="a", type="TaskClaimed")] == [3]
    with pytest.raises(InvalidInput, match="ambiguous"):
        app.events(until=datetime(2026, 3, 1))


def test_a_brief_fits_any_size_and_puts_failures_and_open_work_first(app):
    def chat(ctx):
        for turn in range(30):
            ctx.checkpoint(f"turn {turn}", lambda: "words\nERROR: forged " * 100)
        ctx.wait_for("approved")

    def refuse(ctx):
        raise OSError("the depot\nERROR: is closed " + "x" * 3_000)

    saga = Saga("saga")
    for number in range(40):
        saga.step(lambda ctx: "done " * 200, name=f"early {number}", after=[])
    saga.step(chat)
    saga.step(refuse, after=[], retry=Retry(1), on_failure="escalate")
    run = drained(app, saga, "input " * 1_000, id="one")

    for size in (1, 50, 300, 2_000, 10_000, 1_000_000):
        assert 0 < len(run.brief(size)) <= size
    first, error, stuck, waiting, *_, note = run.brief(700).splitlines()
    assert first.startswith("Run 'one' of saga 'saga' is escalated")
    assert error.startswith("ERROR in refuse: OSError: the depot\\nERROR: is closed")
    assert stuck == f"ESCALATED step 'refuse', an operator must resolve {app.escalations()[0].id}"
    assert waiting == "OPEN step 'chat', waiting"
    assert note.endswith("more left out)")
    whole = run.brief(1_000_000)
    assert "stored 'turn 29'" in whole
    assert whole.count("\nERROR") == 1
    assert len(run.brief()) > 1_900
    with pytest.raises(InvalidInput, match="max_chars"):
        run.brief(0)


def test_a_brief_tells_a_failed_undo_a_fallback_and_a_hook_from_a_failed_step(app):
    hooked = one_step(declined, on_failure=lambda ctx, error: "spare")
    hooked.on_end(lambda ctx, status: 1 / 0, retry=Retry(1))

    assert drained(app, order, "stuck", id="one").brief().splitlines()[2:4] == [
        f"ESCALATED the compensation of step 'reserve', an operator must resolve {app.escalations()[0].id}: "
        "Permanent: the depot is closed",
        "FAILED step 'charge'",
    ]
    assert 'reserve: escalated, result "reserved stuck"' in app.get("one").brief()
    _, hook, fallback, _, result = drained(app, hooked).brief().splitlines()
    assert hook.startswith("ESCALATED hook 'on_end', an operator must resolve")
    assert fallback == "FAILED step 'step', its fallback stood in: Permanent: declined"
    assert result == 'step: completed, result "spare"'


@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_graph_exports_as_mermaid_and_names_stay_text(app):
    hostile = Saga("hostile")
    hostile.step(lambda ctx: 1, name='a"]\nclick s0 <b>#_x_ snake_case')

    assert drained(app, order, "declined").mermaid().splitlines()[:6] == [
        "flowchart TD",
        '    s0["reserve<br>compensated"]',
        '    s1["pack<br>each, completed"]',
        '    s2["charge<br>failed"]',
        "    s0 --> s1",
        "    s1 --> s2",
    ]
    assert (
        hostile.mermaid() == 'flowchart TD\n    s0["a#34;#93;#10;click s0 #60;b#62;#35;#95;x#95; snake_case"]'
    )
