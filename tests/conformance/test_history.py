from datetime import UTC, datetime, timedelta

import pytest

from orchestrator import InvalidInput, NotFound, Retry
from tests.helpers import chain, recording, saga_of


def test_events_have_their_place_origin_and_cause(app, clock):
    run = app.start(recording([], chain("a"), fail="a"), id="one")
    app.work(until_idle=True, name="w1")
    events = run.events()

    assert [(event.version, event.type, event.cause) for event in events] == [
        (1, "RunStarted", None),
        (2, "TaskEnqueued", 1),
        (3, "TaskClaimed", 2),
        (4, "TaskFailed", 3),
        (5, "UndoStarted", 4),
        (6, "TaskEnqueued", 4),
        (7, "TaskClaimed", 6),
        (8, "TaskCompleted", 7),
        (9, "RunEnded", 8),
    ]
    assert {(event.stream, event.at) for event in events} == {
        ("run:one", datetime(2026, 3, 1, 9, tzinfo=UTC))
    }
    claims = [
        (event.actor, event.data["worker"], event.data["compensation"]) for event in (events[2], events[6])
    ]
    assert claims == [("w1", "w1", False), ("w1", "w1", True)]
    assert run.events(after=7) == events[7:]


def test_the_log_pages_by_position_and_records_a_plan_once(make_app):
    saga = saga_of(lambda ctx: 1)
    for _ in range(2):
        make_app().run(saga)
    app, paged = make_app(), []
    while page := app.events(after=paged[-1].position if paged else 0, limit=4):
        paged += page

    assert paged == app.events()
    assert [event.position for event in paged] == list(range(1, 12))
    assert [event.type for event in paged].count("PlanRecorded") == 1


def test_replay_gives_each_past_status_without_the_code(make_app, clock):
    app = make_app()
    run = app.start(saga_of(lambda ctx: 1 / (ctx.attempt - 1), retry=Retry(initial_delay=60, jitter=False)))
    past = [(datetime.now(UTC), run.status())]
    for _ in range(2):
        clock.tick(60)
        app.drain()
        past.append((datetime.now(UTC), run.status()))
    reader = make_app().get(run.id)

    assert [status.steps["<lambda>"].status for _, status in past] == ["ready", "delayed", "completed"]
    for moment, status in past:
        assert reader.replay(at=status.version) == reader.replay(at=moment + timedelta(seconds=59)) == status
    assert reader.replay(at=1).steps["<lambda>"].status == "pending"


@pytest.mark.parametrize(
    ("at", "error", "message"),
    [
        (0, InvalidInput, "from 1"),
        (3, NotFound, "versions 1 to 2"),
        (datetime(2026, 1, 1), InvalidInput, "no time zone"),
        (datetime(2001, 1, 1, tzinfo=UTC), NotFound, "had not started"),
    ],
)
def test_a_point_outside_the_run_is_refused(app, at, error, message):
    with pytest.raises(error, match=message):
        app.enqueue("task").replay(at)


def test_runs_are_filtered_and_paged_newest_first(app, clock):
    good, bad = recording([], chain("a"), name="good"), recording([], chain("a"), fail="a", name="bad")
    hostile = "x' OR '1'='1"
    for number in range(6):
        labels = {"half": str(number // 3), hostile: str(number % 2)}
        app.start(bad if number == 4 else good, id=str(number), labels=labels)
        clock.tick(10)
    app.drain()

    def ids(**filters):
        return "".join(status.id for status in app.runs(**filters))

    assert (ids(), ids(limit=2), ids(after="4", limit=3), ids(after="0")) == ("543210", "54", "321", "")
    assert (ids(status="compensated"), ids(status=["completed", "running"], saga=good)) == ("4", "53210")
    assert (ids(labels={"half": "1"}), ids(labels={"half": "1", hostile: "1"}, after="5")) == ("543", "3")
    assert (ids(since=20), ids(since=datetime(2026, 3, 1, 9, 0, 30, tzinfo=UTC)), ids(saga=hostile)) == (
        "54",
        "543",
        "",
    )
    with pytest.raises(InvalidInput, match="Did you mean 'completed'"):
        app.runs(status="complete")
