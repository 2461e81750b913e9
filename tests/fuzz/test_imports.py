"""Imports: damaged bytes, and edited events that have been sealed again to get past the hashes."""

import gzip
import io
import logging
import shutil
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path

import pytest
from freezegun import freeze_time

from orchestrator import Conflict, InvalidInput, LeaseLost, NotFound, Orchestrator, Refused
from tests.conformance.conftest import _replayed_migration  # noqa: F401
from tests.fuzz import exports
from tests.fuzz.harness import REFUSED, fuzz, outcome
from tests.fuzz.mutating import damaged, mangled_file

DECLINED = Refused, Conflict, NotFound, LeaseLost, InvalidInput


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    """An export of each scene, from long enough ago that its short timers are due."""
    found, folder = {}, tmp_path_factory.mktemp("samples")
    with freeze_time("2026-03-01 09:00:00Z") as clock:
        for name, scene in exports.SCENES.items():
            with Orchestrator(folder / f"{name}.db", **exports.SETTINGS) as app:
                scene(app, clock)
                app.export(out := io.BytesIO())
            found[name] = out.getvalue()
    return found


@pytest.fixture
def empty_app(backend, url, sql, caplog):
    """Lends an application on an empty database, which is replaced once something has been imported."""
    caplog.set_level(logging.CRITICAL)
    numbers, apps = count(), []

    @contextmanager
    def lend():
        if not apps:
            Path(folder := f"files{next(numbers)}").mkdir()
            location = f"{folder}/log.db" if backend == "sqlite" else f"{url}_{folder}"
            apps.append(
                (Orchestrator(location, archive=folder, artifacts=folder, **exports.SETTINGS), folder)
            )
        is_empty = False
        try:
            yield apps[0][0]
            is_empty = not apps[0][0].events(limit=1)
        finally:
            if not is_empty:
                discard()

    def discard():
        app, folder = apps.pop()
        app.close()
        shutil.rmtree(folder)
        if backend != "sqlite":
            sql(f"DROP SCHEMA {url.rpartition('=')[2]}_{folder} CASCADE")

    yield lend
    if apps:
        discard()


def imports(app, content):
    if outcome(partial(app.import_, io.BytesIO(content))) is REFUSED:
        assert (app.events(), app.runs(), app.decisions.list(), app.workers()) == ([], [], [], [])
        assert not list(Path().glob("files*/*/*.gz"))
        return False
    return True


def read_all(app):
    assert app.verify().faults == []
    for status in app.runs():
        run = app.get(status.id)
        assert run.replay().status == status.status
        assert run.explain() and run.brief() and run.frames() and run.mermaid()
    for status in app.decisions.list():
        assert app.decisions.get(status.id).explain()
    listings = app.queues, app.workers, app.breakers, app.schedules, app.triggers, app.escalations
    for listing in (*listings, app.facts.list, app.markers.list, app.tokens.list):
        listing()
    app.replay(app.events(archived=True)[-1].at)


def work_on(app):
    """Any one command may be declined. None may crash, and other work must go on."""

    def attempt(command, *arguments, **keywords):
        with suppress(*DECLINED):
            return command(*arguments, **keywords)

    app.drain()
    attempt(app.facts.update, "price", lambda _: 2)
    attempt(app.facts.update, "stock/pens", lambda _: 2)
    attempt(app.markers.claim, "dock", "cy", ttl=5)
    attempt(lambda: app.decisions.get("vote").cast("ben", "go"))
    for escalation in app.escalations():
        attempt(escalation.resolve, "retry", by="ana", reason="again")
    for status in app.runs(waiting_for="go"):
        attempt(app.get(status.id).signal, "go")
    if claim := app.claim("agents", worker="ben"):
        attempt(claim.complete)
    app.drain()
    for status in app.runs():
        attempt(app.get(status.id).cancel)
    app.enqueue("task", queue="fresh", id="fresh")
    app.claim("fresh", worker="cy").complete(5)
    app.drain()
    app.compact(0)
    assert (app.get("fresh").result(0), app.verify().faults) == (5, [])


def test_sealing_an_unedited_export_changes_nothing(samples, empty_app):
    for sample in samples.values():
        assert exports.sealed(*exports.parsed(sample)) == sample
        with empty_app() as app:
            assert imports(app, sample)
            read_all(app)
            work_on(app)


def hashes(export):
    return [(event["position"], event["hash"]) for event in exports.parsed(export)[1]]


def test_a_damaged_export_is_refused_or_gives_the_same_log(samples, empty_app):
    def check(chance):
        sample = samples[chance.choice(list(samples))]
        if chance.random() < 0.2:
            content = damaged(chance, gzip.compress(sample, mtime=0))
        else:
            content = mangled_file(chance, sample.decode(), ['"check":', '"file"', '"end"', '"stream"'])
        with empty_app() as app:
            if imports(app, content):
                app.export(again := io.BytesIO())
                assert hashes(again.getvalue()) == hashes(sample)

    fuzz(check, 60)


@pytest.mark.parametrize(("backend", "per_seed"), [("sqlite", 25), ("postgres", 3)])
def test_an_edited_and_resealed_export_is_refused_or_can_be_worked_on(samples, empty_app, per_seed):
    def check(chance):
        header, events, files = exports.parsed(samples[chance.choice(list(samples))])
        edit = exports.edit(chance, events)
        content = exports.sealed(header, events, files, rename_plans=chance.random() < 0.9)
        try:
            with empty_app() as app:
                # An export without files may name any: it was made with --no-files.
                if imports(app, content) and (files or b"$artifact" not in content):
                    read_all(app)
                    work_on(app)
        except BaseException as error:
            error.add_note(f"after {edit}")
            raise

    fuzz(check, per_seed)


def data(**changes):
    return lambda event, events: event["data"].update(changes)


def envelope(**changes):
    return lambda event, events: event.update(changes)


def renamed(stream):
    def rename(event, events):
        for each in [each for each in events if each["stream"] == event["stream"]]:
            each["stream"] = stream

    return rename


def dropped(event, events):
    events.remove(event)


def cut(event, events):
    events[:] = [
        each for each in events if each["stream"] != event["stream"] or each["version"] < event["version"]
    ]


def repeated(event, events):
    events[events.index(event) + 1].update(type=event["type"], data=event["data"])


def step(**changes):
    return lambda event, events: event["data"]["plan"]["steps"][-1].update(changes)


FOUND = [
    ("odd", "PlanRecorded", step(after=["other"]), "comes after one that it lacks"),
    ("odd", "PlanRecorded", step(name="a", after=["a"]), "form a cycle"),
    ("odd", "RunStarted", renamed("run:a\0b"), "NUL"),
    ("odd", "RunStarted", renamed("run:" + "é" * 3_000), "the limit is 512"),
    ("odd", "RunStarted", repeated, "does not follow"),
    ("odd", "RunStarted", data(delay=1e308), "its delay is out of range"),
    ("odd", "TaskEnqueued", repeated, "does not follow"),
    ("odd", "TaskClaimed", data(fence=10**9), "does not follow"),
    ("odd", "TaskClaimed", dropped, "does not"),
    ("odd", "Checkpointed", envelope(cause=9), "its cause does not come before it"),
    ("odd", "Checkpointed", envelope(position=1), "before the event that it follows"),
    ("odd", "ItemsListed", data(items=[0, 1, 2]), "does not follow"),
    ("odd", "RunEnded", cut, "the events that follow from it are missing"),
    ("waits", "RunStarted", cut, "are not both in the export"),
    ("compacted", "ArchiveWritten", cut, "its archive file is not listed"),
    ("compacted", "ArchiveWritten", repeated, "listed twice"),
    ("compacted", "RunStarted", envelope(actor="other"), "does not match its events"),
    ("registers", "MarkerClaimed", renamed("queue:new"), "does not belong"),
    ("registers", "TriggerSet", data(plan="0" * 32), "lacks its plan"),
    ("registers", "TokenIssued", envelope(position=1), "another event has its position"),
    ("decisions", "ConsensusOpened", renamed("decision:plan\0"), "NUL"),
]


@pytest.mark.parametrize(
    ("scene", "kind", "edit", "said"), FOUND, ids=[f"{each[1]}, {each[3]}" for each in FOUND]
)
def test_resealed_exports_that_were_found(samples, app, scene, kind, edit, said):
    header, events, files = exports.parsed(samples[scene])
    edit(next(event for event in events if event["type"] == kind), events)

    with pytest.raises(InvalidInput, match=rf"line \d+: .*{said}.*Nothing was imported"):
        app.import_(io.BytesIO(exports.sealed(header, events, files)))
    assert list(Path().iterdir()) == []
