"""The commands that only read."""

from rich.console import Group

from orchestrator import parsing
from orchestrator.app import operations
from orchestrator.cli import terminal
from orchestrator.cli.display import forensic_views, run_views, swarm_views
from orchestrator.cli.inputs import flags
from orchestrator.cli.terminal import show
from orchestrator.clock import now_us
from orchestrator.durations import to_us


def status(db: str | None, run: str | None, as_json: bool) -> None:
    with operations.existing(db) as app:
        if run is not None:
            show(app.get(run).status(), run_views.run, as_json)
            return
        counts, depths, alive = operations.counts(app), app.queues(), app.workers()
    summary = Group(run_views.counts(counts), "", swarm_views.queues(depths), "", swarm_views.workers(alive))
    show({"runs": counts, "queues": depths, "workers": alive}, lambda _: summary, as_json)


def status_at(
    db: str | None, archive: str | None, run: str | None, at: str, limit: int, as_json: bool
) -> None:
    with operations.existing(db, archive) as app:
        if run is None:
            show(then := app.replay(parsing.time(at, "--at"), limit=limit), forensic_views.moment, as_json)
            if to_us(then.at) > now_us():
                terminal.complain("That time is yet to come, so this is how things stand now.", "note")
        else:
            show(app.get(run).replay(parsing.point(at, "--at")), run_views.run, as_json)


def runs(db: str | None, selection: flags.Selection, after: str | None, limit: int, as_json: bool) -> None:
    with operations.existing(db) as app:
        found = app.runs(**selection.keywords(), after=after, limit=limit)
    show(found, run_views.runs, as_json)
    terminal.offer_more(found, limit, as_json)


def schedules(db: str | None, as_json: bool) -> None:
    with operations.existing(db) as app:
        show(app.schedules(), run_views.schedules, as_json)


def breakers(db: str | None, as_json: bool) -> None:
    with operations.existing(db) as app:
        show(app.breakers(), run_views.breakers, as_json)
