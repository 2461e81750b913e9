"""The commands that write, and need none of the user's code."""

from orchestrator.app import admin
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.cli import views
from orchestrator.cli.terminal import show, text


def cancel(db: str | None, run_id: str, reason: str, expected_version: int | None, as_json: bool) -> None:
    with admin.existing(db) as app:
        run = app.get(run_id)
        run.cancel(reason, expected_version=expected_version)
        show(run.status(), views.run, as_json)


def migrate(db: str | None, as_json: bool) -> None:
    with Orchestrator(db) as app:
        revision, name = admin.migrate(app), admin.name_of(app)
    show({"database": name, "schema": revision}, lambda _: text(f"{name} is at schema {revision}."), as_json)
