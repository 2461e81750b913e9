"""The commands that only read."""

import time
from collections.abc import Iterator

from rich.console import Group

from orchestrator.app import admin
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.cli import flags, swarm_views, terminal, views
from orchestrator.cli.terminal import show
from orchestrator.events.envelope import Event
from orchestrator.limits import MAX_POSITION, check_int
from orchestrator.store.database import Unreachable

_FOLLOW_S = 0.1
# Small, since each event may hold megabytes.
_PAGE = 200


def status(db: str | None, run: str | None, as_json: bool) -> None:
    with admin.existing(db) as app:
        if run is not None:
            show(app.get(run).status(), views.run, as_json)
            return
        counts, depths, alive = admin.counts(app), app.queues(), app.workers()
    summary = Group(views.counts(counts), "", swarm_views.queues(depths), "", swarm_views.workers(alive))
    show({"runs": counts, "queues": depths, "workers": alive}, lambda _: summary, as_json)


def runs(db: str | None, selection: flags.Selection, after: str | None, limit: int, as_json: bool) -> None:
    with admin.existing(db) as app:
        found = app.runs(**selection.keywords(), after=after, limit=limit)
    show(found, views.runs, as_json)
    terminal.offer_more(found, limit, as_json)


def schedules(db: str | None, as_json: bool) -> None:
    with admin.existing(db) as app:
        show(app.schedules(), views.schedules, as_json)


def breakers(db: str | None, as_json: bool) -> None:
    with admin.existing(db) as app:
        show(app.breakers(), views.breakers, as_json)


def replay(db: str | None, run: str, at: str | None, as_json: bool) -> None:
    point = None if at is None else flags.version_or_time(at)
    with admin.existing(db) as app:
        show(app.get(run).replay(point), views.run, as_json)


def events(db: str | None, run: str | None, after: int, follow: bool, as_json: bool) -> None:
    check_int(after, "--after", 0, MAX_POSITION)
    console = terminal.console()
    with admin.existing(db) as app:
        for event in _events(app, run, after, follow):
            if as_json:
                terminal.print_json(event, one_line=True)
            else:
                console.print(views.event(event), soft_wrap=True)


def _events(app: Orchestrator, run_id: str | None, after: int, follow: bool) -> Iterator[Event]:
    run = None if run_id is None else app.get(run_id)
    position, version = after, 0
    while True:
        try:
            page = app.events(after=position, limit=_PAGE) if run is None else run.events(after=version)
        except Unreachable:
            if not follow:
                raise
            page = []
        yield from (event for event in page if event.position > after)
        if page:
            position, version = page[-1].position, page[-1].version
        elif follow:
            time.sleep(_FOLLOW_S)
        else:
            return
