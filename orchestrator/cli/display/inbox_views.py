"""How escalations, and the answers to them, look on a terminal."""

from rich.console import Group, RenderableType
from rich.text import Text

from orchestrator.app.escalations import Escalation, Resolutions
from orchestrator.cli.display import coordination_views, parts, run_views
from orchestrator.cli.terminal import text
from orchestrator.coordination.decisions.status import DecisionStatus
from orchestrator.queries.run_status import RunStatus
from orchestrator.text import signed


def standing(status: RunStatus | DecisionStatus) -> RenderableType:
    return run_views.run(status) if isinstance(status, RunStatus) else coordination_views.decision(status)


def outcome(done: Resolutions, action: str, dry_run: bool) -> RenderableType:
    count, refused = f"{len(done.resolved):,}", f", and {len(done.refused):,} refused" if done.refused else ""
    if not dry_run:
        return text(f"{count} resolved with {action}{refused}.")
    listed, unlisted = done.resolved[: parts.MAX_LISTED], done.resolved[parts.MAX_LISTED :]
    more = [f"... and {len(unlisted):,} more"] if unlisted else []
    summary = f"{count} would be resolved with {action}{refused}. Nothing was changed."
    return Group(*map(text, [*listed, *more, summary]))


def summary(found: list[Escalation]) -> RenderableType:
    if not found:
        return text("Nothing waits for a person.")
    rows = [
        (each.id, each.saga, _failed(each), parts.time(each.at), parts.failure(each.report["error"]))
        for each in found
    ]
    hint = text("Read one with: orchestrator escalations ID", "dim")
    return Group(parts.table(("escalation", "saga", "failed", "since", "error"), rows), hint)


def reports(found: list[Escalation]) -> RenderableType:
    return Group(*(part for each in found for part in _report(each)))


def _report(escalation: Escalation) -> list[RenderableType]:
    report = escalation.report
    facts = [
        ("escalation", escalation.id),
        ("version", escalation.version),
        ("run", escalation.run_id and f"{escalation.run_id} of saga {escalation.saga}"),
        ("parent", report["parent"]),
        ("input", report["input"]),
        ("failed", _failed(escalation)),
        ("item", report["item"]),
        ("error", parts.failure(report["error"])),
        ("why", report["why"]),
    ]
    decided = [
        (each["what"], signed(each["by"] or "policy", each["via"]), each["reason"])
        for each in report["decided"]
    ]
    tried = [
        (
            each["attempt"],
            each["at"][:19] + "Z",
            each["worker"] and signed(each["worker"], each["via"]),
            parts.failure(each["error"]),
        )
        for each in report["tried"]
    ]
    standing = [
        (
            each["step"],
            each["status"],
            each["result"] or ", ".join(map("=".join, each["checkpoints"].items())),
        )
        for each in report["not_undone"]
    ]
    tables = (
        (("decided", "by", "reason"), decided),
        (("tried", "at", "worker", "error"), tried),
        (("not undone", "status", "result"), standing),
    )
    about_result = (
        ", the choice" if escalation.decision_id else ", and --app APP to check it against the step's type"
    )
    command = f"orchestrator resolve {escalation.id} {'|'.join(report['actions'])} --reason TEXT"
    return [
        parts.facts(facts),
        *(part for headers, rows in tables if rows for part in (Text(), parts.table(headers, rows))),
        Text(),
        text(command, "bold"),
        text(f"With complete, add --result JSON{about_result}.", "dim"),
        Text(),
    ]


def _failed(escalation: Escalation) -> str:
    kind, step = escalation.report["failed"], escalation.step
    if escalation.decision_id is not None:
        return f"decision {escalation.decision_id}"
    if step is None:
        return "the run's timeout"
    return f"{kind} {step}" if kind in ("step", "hook") else f"{kind} of {step}"
