from datetime import UTC, datetime

import pytest

from orchestrator import InvalidInput, NotFound
from orchestrator.app.doctor import examine
from tests.helpers import eventually, one_step

HOUR = 3_600
report = one_step(lambda ctx: ctx.input, "report")


def fired(app, name):
    runs = app.runs(labels={"schedule": name}, limit=1_000)
    return [run.id.removeprefix(f"{name}-2026-") for run in reversed(runs)]


@pytest.mark.parametrize(
    ("day", "half_past_one", "half_past_two"),
    [
        ((3, 8), ["03-08T06:30Z", "03-09T05:30Z"], ["03-08T07:00Z", "03-09T06:30Z"]),
        ((11, 1), ["11-01T05:30Z", "11-02T06:30Z"], ["11-01T07:30Z", "11-02T07:30Z"]),
    ],
)
def test_two_workers_cross_a_change_of_new_yorks_clocks(make_app, clock, day, half_past_one, half_past_two):
    clock.tick((datetime(2026, *day, 3, tzinfo=UTC) - datetime.now(UTC)).total_seconds())
    apps = make_app(report), make_app(report)
    for app in apps:
        for name, cron in (("hourly", "0 * * * *"), ("one", "30 1 * * *"), ("two", "30 2 * * *")):
            app.schedule(name, report, cron=cron, timezone="America/New_York")

    for turn, seconds in enumerate([HOUR / 4] * 24 + [HOUR] * 24):
        clock.tick(seconds)
        apps[turn % 2].drain()
    apps[0].drain()

    assert (fired(app, "one"), fired(app, "two")) == (half_past_one, half_past_two)
    assert [name[6:8] for name in fired(app, "hourly")] == [f"{hour % 24:02}" for hour in range(4, 34)]


def test_racing_workers_fire_each_time_once(make_app, clock):
    apps = [make_app(report) for _ in range(3)]
    apps[0].schedule("often", report, 7, cron="* * * * *")

    with apps[0].worker(), apps[1].worker(), apps[2].worker():
        for count in range(1, 6):
            clock.tick(60)
            eventually(lambda count=count: len(apps[0].runs(status="completed")) == count)

    assert sum(event.type == "ScheduleFired" for event in apps[0].events()) == 5


def test_after_downtime_it_fires_once_for_the_latest_time(app, clock):
    app.schedule("hourly", report, cron="@hourly")
    clock.tick(100.5 * HOUR)
    app.schedule("hourly", report, cron="@hourly")

    app.drain()

    assert fired(app, "hourly") == ["03-05T13:00Z"]
    assert [event.data["missed"] for event in app.events() if event.type == "ScheduleFired"] == [True]
    assert app.schedules()[0].next_at == datetime(2026, 3, 5, 14, tzinfo=UTC)


def test_a_schedule_can_be_replaced_and_removed_and_starts_the_highest_version(make_app, clock):
    app = make_app(report, one_step(lambda ctx: ctx.input * 2, "report", {"version": 2}))
    app.schedule("it", "report", 1, cron="@hourly")
    app.schedule("it", "report", 21, cron="*/5 * * * *")
    clock.tick(300)
    app.drain()
    app.unschedule("it")
    clock.tick(HOUR)
    app.drain()

    assert ([run.steps["step"].result for run in app.runs()], app.schedules()) == ([42], [])
    with pytest.raises(NotFound):
        app.unschedule("other")


def test_one_whose_saga_is_gone_is_reported_and_stops_nothing(make_app, clock, caplog):
    other = one_step(lambda ctx: 1, "other")
    old, new = make_app(report), make_app(other)
    old.schedule("gone", report, cron="@hourly")
    new.schedule("kept", other, cron="@hourly")
    clock.tick(1.5 * HOUR)

    new.drain()

    assert [(run.saga, run.status) for run in new.runs()] == [("other", "completed")]
    assert caplog.text.count("no saga named 'report'") == 1
    assert (
        sum("'gone'" in each.detail for each in examine(new, with_code=True) if each.status == "fault") == 2
    )
    old.drain()
    assert fired(old, "gone") == ["03-01T10:00Z"]


@pytest.mark.parametrize("backend", ["sqlite"])
@pytest.mark.parametrize(
    ("cron", "zone", "said"),
    [
        ("61 * * * *", "UTC", "Bad minute"),
        ("0 0 30 2 *", "UTC", "day-of-month"),
        ("* * * * * *", "UTC", "6 fields"),
        ("0 9 * * MOND", "UTC", "Did you mean 'MON'"),
        ("hourli", "UTC", "Did you mean '@hourly'"),
        ("0 0 */31 2 MON#5", "UTC", "no time"),
        ("@daily", "America/New_Yrok", "Did you mean 'America/New_York'"),
        ("@daily", "berlin", "Did you mean 'Europe/Berlin'"),
        ("@daily", "../../etc/passwd", "no time zone"),
        ("@daily", "Europe", "no time zone"),
    ],
)
def test_a_bad_line_or_zone_is_refused(app, cron, zone, said):
    with pytest.raises(InvalidInput, match=said):
        app.schedule("it", report, cron=cron, timezone=zone)

    assert app.events() == []


def test_a_deploy_that_leaves_no_worker_for_some_minutes_loses_no_firing(app, clock):
    app.schedule("often", report, cron="* * * * *")
    clock.tick(3.5 * 60)

    app.drain()

    assert fired(app, "often") == ["03-01T09:01Z", "03-01T09:02Z", "03-01T09:03Z"]
    assert not any(event.data["missed"] for event in app.events() if event.type == "ScheduleFired")


@pytest.mark.parametrize(
    ("saga", "input", "first"),
    [
        (report, 2, ("report", 1)),
        (one_step(lambda ctx: 1, "renamed"), 2, ("renamed", 2)),
        (one_step(lambda ctx: 1, "report", {"input": list[int]}), [2], ("report", [2])),
    ],
)
def test_new_settings_lose_no_firing_that_was_due_by_the_old(make_app, clock, saga, input, first):
    make_app().schedule("it", report, 1, cron="@hourly")
    clock.tick(HOUR + 5)

    for new in (make_app(saga), make_app(saga)):
        new.schedule("it", saga, input, cron="30 * * * *")
    clock.tick(HOUR / 2)
    new.drain()

    assert fired(new, "it") == ["03-01T10:00Z", "03-01T10:30Z"]
    assert [(run.saga, run.input) for run in reversed(new.runs(status="completed"))] == [
        first,
        (saga.name, input),
    ]
    assert (new.schedules()[0].next_at.minute, new.verify().faults) == (30, [])
