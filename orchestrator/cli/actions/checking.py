"""The `doctor` command."""

from orchestrator.app import operations
from orchestrator.app.doctor import examine
from orchestrator.cli.display import run_views
from orchestrator.cli.load_app import load_app
from orchestrator.cli.terminal import show


def doctor(target: str | None, db: str | None, policies: str | None, as_json: bool) -> int:
    with load_app(target, db, policies) as app:
        operations.restrict(app, "inspect")
        findings = examine(app, with_code=target is not None)
    healthy = all(finding.status != "fault" for finding in findings)
    show({"ok": healthy, "checks": findings}, lambda _: run_views.findings(findings), as_json)
    return 0 if healthy else 1
