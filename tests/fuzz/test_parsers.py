"""Cron lines, times, digests, the ids of claims and escalations, and database URLs."""

import os
from datetime import UTC, datetime, timedelta, timezone
from urllib.parse import quote

import pytest

from orchestrator import InvalidInput, LimitExceeded, NotFound, argument_parsing
from orchestrator.app import claim as app_claim
from orchestrator.durations import to_datetime, to_us
from orchestrator.maintenance import verify
from orchestrator.queries import escalations as queries_escalations
from orchestrator.rules import cron
from orchestrator.store.database_url import database_at
from tests.fuzz.harness import REFUSED, fuzz, outcome
from tests.fuzz.mutating import mutated

START = datetime(2026, 3, 1, tzinfo=UTC)
UNKNOWN = InvalidInput, LimitExceeded, NotFound


def cron_field(chance, low, high):
    # Every month has a 28th.
    first, step = chance.randint(low, 28 if high == 31 else high), chance.randint(1, 9)
    last = chance.randint(first, high)
    return chance.choice(
        [
            ("*", range(low, high + 1)),
            (f"*/{step}", range(low, high + 1, step)),
            (f"{first},{last}", [first, last]),
            (f"{first}-{last}/{step}", range(first, last + 1, step)),
        ]
    )


def test_a_cron_line_fires_when_a_search_of_the_calendar_says():
    def check(chance):
        fields = [cron_field(chance, *bounds) for bounds in ((0, 59), (0, 23), (1, 31), (1, 12), (0, 6))]
        texts, (minutes, hours, days, months, weekdays) = zip(*fields, strict=True)
        line, now = " ".join(texts), START + timedelta(seconds=chance.randrange(10**8))
        # As in Debian's cron: where neither kind of day begins with a star, one of them is enough.
        joined = all if "*" in texts[2] + texts[4] else any
        dates = (now.replace(hour=0, minute=0, second=0) + timedelta(days=n) for n in range(20_000))
        right = next(
            moment
            for day in dates
            if day.month in months and joined([day.day in days, day.isoweekday() % 7 in weekdays])
            for hour in hours
            for minute in minutes
            if (moment := day.replace(hour=hour, minute=minute)) > now
        )

        assert to_datetime(cron.next_after(line, "UTC", to_us(now))) == right, (line, now)
        assert cron.latest_until(line, "UTC", 0, to_us(right) + 59_000_000) == to_us(right), (line, now)

    fuzz(check, 100)


def test_damaged_cron_lines_and_zones():
    def check(chance):
        line = chance.choice(["*/5 1-3 * JAN MON", "30 2 L * *", "0 0 * * 5#2", "@daily", "0 3 29 2 *"])
        zone = chance.choice(["UTC", "America/New_York", "Australia/Lord_Howe", "Pacific/Apia"])
        if chance.random() < 0.02:
            zone = mutated(chance, zone, ["a/" * 250, "..", "__init__.py", "tzdata.zi", "posix/"])[:512]
        else:
            line = mutated(chance, line, ["L", "W", "LW", "#5", "SUN", "31", "7"])[:512]
        now_us = to_us(START) + chance.randrange(10**14)

        found = outcome(cron.next_after, line, zone, now_us)

        if found is not REFUSED:
            assert cron.latest_until(line, zone, found, found + 1) == found > now_us, (line, zone)

    fuzz(check, 150)


def test_a_range_of_one_value_has_only_that_whatever_its_step():
    found = cron.next_after("0 5-5/3 * * *", "UTC", to_us(START + timedelta(hours=6)))
    assert to_datetime(found) == START + timedelta(days=1, hours=5)


@pytest.mark.parametrize("zone", ["__init__/a", "a/" * 250 + "a"], ids=["a module", "many folders"])
def test_zones_that_were_found(zone):
    with pytest.raises(InvalidInput, match="There is no time zone"):
        cron.next_after("@daily", zone, 0)


def test_times(app):
    run = app.enqueue("task")

    def check(chance):
        zone = timezone(timedelta(minutes=chance.randint(-1_439, 1_439)))
        moment = (START + timedelta(microseconds=chance.randrange(10**15))).astimezone(zone)
        moment = moment.replace(year=chance.choice([1, 2024, 9_999]), month=chance.choice([1, 12]))
        moment = moment.replace(day=chance.choice([1, 31]))
        text = moment.isoformat(chance.choice("T "))
        assert argument_parsing.point(text, "at") == argument_parsing.age_or_time(text, "since") == moment
        assert argument_parsing.time(moment.isoformat().replace("+", " "), "at") == moment

        text = chance.choice([text, mutated(chance, chance.choice([text, "3", "2h"]), [" UTC", "W09"])])
        outcome(lambda text: run.replay(argument_parsing.point(text, "at")), text, refusals=UNKNOWN)
        outcome(lambda text: app.replay(argument_parsing.time(text, "at")), text)
        outcome(lambda text: app.runs(since=argument_parsing.age_or_time(text, "since")), text)
        outcome(lambda text: app.events(until=argument_parsing.age_or_time(text, "until")), text)

    fuzz(check, 100)


def test_digests(app):
    app.enqueue("task")
    digest = app.verify().digest

    def check(chance):
        text = mutated(chance, digest, ["9" * 18])
        if (found := outcome(verify.parse_digest, text)) is not REFUSED:
            assert verify.parse_digest(str(found)) == found
            assert app.verify(text).ok == (
                found[1:] == verify.parse_digest(digest)[1:] and found.position >= 3
            ), text

    fuzz(check, 100)


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_no_other_id_reaches_a_claim_or_an_escalation(app):
    runtime = app._runtime
    app.enqueue("task", id="a@1", on_failure="escalate")
    claim = app.claim(worker="agent")
    claim.fail("no", permanent=True)
    [escalation] = app.escalations()

    def check(chance):
        text = mutated(chance, claim.id, ["9" * 9, "9" * 18])
        if outcome(app_claim.find, runtime, runtime.database, text, refusals=NotFound) is not REFUSED:
            assert text.split("-")[1:] == claim.id.split("-")[1:]

        text = mutated(chance, escalation.id, ["d", "@d"])
        if (place := outcome(queries_escalations.parse_id, text, refusals=UNKNOWN)) is not REFUSED:
            assert queries_escalations.parse_id(queries_escalations.format_id(place)) == place
        if place != queries_escalations.parse_id(escalation.id):
            done = outcome(app.resolve_many, [text], "skip", by="ana", reason="why not", refusals=UNKNOWN)
            assert done is REFUSED or done.resolved == [], text

    fuzz(check, 50)
    assert app.escalations() == [escalation]


def test_database_urls():
    """Reading one opens no file and no connection."""

    def check(chance):
        password = quote("hunter2" + "".join(chance.choices("@:/?#% é", k=2)), safe="")
        server = f"postgresql://ana:{password}@127.0.0.1:5432/shop?schema=s"
        assert database_at(server).name == "postgresql://ana:***@127.0.0.1:5432/shop?schema=s"

        sample = chance.choice([server, server, "sqlite:///a/b.db", "~/b.db", "sqlite://"])
        text = mutated(chance, sample, ["+psycopg", "&schema=t", "?host=/tmp", "[::1]", "~", "://"])
        found = outcome(database_at, text)
        if found is not REFUSED and text.startswith(f"postgresql://ana:{password}@"):
            assert text.count("hunter2") > 1 or "hunter2" not in found.name, text

    fuzz(check, 200)


@pytest.mark.skipif(os.name != "posix", reason="Windows has such names")
def test_a_path_with_a_lone_surrogate_is_refused():
    with pytest.raises(InvalidInput, match="no file's name can"):
        database_at("~\ud800/shop.db")


@pytest.mark.parametrize(
    "rest", ["\udcffna@127.0.0.1/shop", "ana:a%00b@127.0.0.1/shop", "127.0.0.1/shop?user=a%00"]
)
def test_a_url_that_libpq_could_not_be_given_whole_is_refused(rest):
    with pytest.raises(InvalidInput, match="a NUL character, or bytes that are not text"):
        database_at(f"postgresql://{rest}")
