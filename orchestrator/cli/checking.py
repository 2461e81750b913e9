"""The `doctor` command."""

from orchestrator.app import admin
from orchestrator.app.doctor import examine
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.cli import views
from orchestrator.cli.loading import load_app
from orchestrator.cli.terminal import show


def doctor(target: str | None, db: str | None, as_json: bool) -> int:
    with Orchestrator(db) if target is None else load_app(target, db) as app:
        admin.restrict(app, "inspect")
        findings = examine(app)
    healthy = all(finding.status != "fault" for finding in findings)
    show({"ok": healthy, "checks": findings}, lambda _: views.findings(findings), as_json)
    return 0 if healthy else 1
