"""The commands that write, and run none of the user's steps."""

from rich.console import Group

from orchestrator.app import operations, run_commands, start
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.cli.display import run_views
from orchestrator.cli.inputs import flags
from orchestrator.cli.inputs.run_inputs import single
from orchestrator.cli.load_app import load_app
from orchestrator.cli.terminal import complain, print_json, show, text
from orchestrator.errors import InvalidInput, nearest
from orchestrator.text import safe


def cancel(db: str | None, run_id: str, reason: str, expected_version: int | None, as_json: bool) -> None:
    with operations.existing(db) as app:
        run = app.get(run_id)
        run.cancel(reason, expected_version=expected_version)
        show(run.status(), run_views.run, as_json)


def signal(
    db: str | None,
    run_id: str,
    name: str,
    payload: str | None,
    signal_id: str | None,
    by: str | None,
    expected_version: int | None,
    as_json: bool,
) -> None:
    with operations.existing(db) as app:
        run = app.get(run_id)
        awaited = (run.status().waiting_for or "").split("; ")
        value = single(payload, app._runtime.max_value_bytes, "--payload")
        run.signal(name, value, id=signal_id, by=by, expected_version=expected_version)
        if name not in awaited and (hint := nearest(name, awaited)):
            complain(f"Signal {name!r} is kept, but no step waits for it now.{hint}", "note")
        show(run.status(), run_views.run, as_json)


def rerun(
    db: str | None,
    target: str | None,
    policies: str | None,
    chosen: flags.Choice[flags.Selection],
    new_id: str | None,
    expected_version: int | None,
    dry_run: bool,
    as_json: bool,
) -> None:
    """All start, or none. One run that is named alone is always rerun; of many, each is only once."""
    if new_id is not None and len(chosen.ids) != 1:
        raise InvalidInput("--id names one new run, so it goes with one RUN.")
    if expected_version is not None and len(chosen.ids) != 1:
        raise InvalidInput("--expected-version is that of one run, so it goes with one RUN.")
    with operations.restrict(load_app(target, db, policies), "upgrade") as app:
        if expected_version is not None:
            operations.check_version(app.get(chosen.ids[0]), expected_version)
        ids = list(dict.fromkeys(app.get(run).id for run in chosen.ids)) or _matching(app, chosen.filters)
        if is_one := len(chosen.ids) == 1:
            prepared = {ids[0]: start.again(app._runtime, ids[0], new_id)}
        else:
            prepared = run_commands.prepare(app._runtime, ids)
        if passed_over := len(ids) - len(prepared):
            complain(
                f"Passed over {passed_over:,}: rerun before, or itself a rerun that is open or completed. "
                "To rerun such a run, name it alone.",
                "note",
            )
        ids = list(prepared)
        if dry_run:
            note = f"{len(ids):,} would be rerun. Nothing was changed."
            show(
                operations.statuses(app, ids), lambda found: Group(run_views.runs(found), text(note)), as_json
            )
            return
        started = operations.statuses(
            app, prepared[ids[0]].start() if is_one else start.start_together([*prepared.values()])
        )
    if as_json:
        print_json(started[0] if is_one else started)
    else:
        print(*(safe(status.id) for status in started), sep="\n", end="\n" if started else "")


def _matching(app: Orchestrator, selection: flags.Selection) -> list[str]:
    """Oldest first. A child is rerun by its parent, so it is left out."""
    keywords, ids, after = selection.keywords(), list[str](), None
    while page := app.runs(**keywords, after=after, limit=1_000):
        ids += [status.id for status in page if status.parent is None]
        after = page[-1].id
    return ids[::-1]


def unschedule(db: str | None, name: str, as_json: bool) -> None:
    with operations.existing(db) as app:
        app.unschedule(name)
        show(app.schedules(), run_views.schedules, as_json)


def migrate(db: str | None, as_json: bool) -> None:
    with Orchestrator(db) as app:
        revision, name = operations.migrate(app), operations.name_of(app)
    show({"database": name, "schema": revision}, lambda _: text(f"{name} is at schema {revision}."), as_json)
