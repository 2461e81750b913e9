"""This module holds `escalations` and `resolve`, the commands for problems that wait for an operator."""

from __future__ import annotations

import gc
import sys
from typing import TYPE_CHECKING, Annotated

from rich.console import Group, RenderableType
from rich.text import Text
from typer import Argument, Option

from orchestrator.cli import flags, terminal
from orchestrator.cli.app_loader import load_app, open_database
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.cli.decisions import render_decision
from orchestrator.cli.formatting import MAX_LISTED, error_summary, field_list, table, timestamp
from orchestrator.cli.runs import render_run
from orchestrator.cli.terminal import show, text
from orchestrator.errors import InvalidInput
from orchestrator.limits import MAX_PAGE, check_choice
from orchestrator.text import name_with_actor

if TYPE_CHECKING:
    from orchestrator import Escalation, Resolutions

ErrorTypeFilter = Annotated[
    str | None,
    Option("--error-type", metavar="TYPE", help="Filter by the error's type, such as ConnectionError."),
]

commands = CommandSet(Panel.CONTROL)


@commands.add("orchestrator escalations --saga checkout", "orchestrator escalations order-7")
def escalations(
    id: Annotated[
        str | None,
        Argument(metavar="[ID]", help="The id of an escalation or of a run, to show the full report."),
    ] = None,
    saga: flags.SagaFilter = None,
    step: flags.StepFilter = None,
    labels: flags.LabelFilter = None,
    error_type: ErrorTypeFilter = None,
    after: flags.AfterId = None,
    limit: flags.Limit = 100,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """List the problems that are waiting for an operator.

    An escalation is a problem that the engine cannot resolve by itself, such as a compensation that keeps
    failing. The oldest open escalation is listed first.
    """
    from orchestrator.app import internal_api
    from orchestrator.app.escalations import escalation_filter

    filters = escalation_filter(saga, step, flags.labels(labels), error_type, after, limit)
    with open_database(db) as app:
        page = internal_api.find_escalations(app, filters, id)
    show(page, _render_reports if id is not None and page else _render_escalations, as_json)
    terminal.hint_next_page(page, limit, as_json)


@commands.add(
    "orchestrator resolve order-7 retry --reason 'The bank is back up'",
    "orchestrator resolve retry --error-type ConnectionError\n--rate 100/s --reason 'The outage is over'",
)
def resolve(
    arguments: Annotated[
        list[str],
        Argument(
            metavar="[ID]... ACTION",
            help="The ids of escalations or of their runs, and then the action: "
            "retry, complete, skip, compensate or abandon.",
        ),
    ],
    reason: flags.Reason,
    by: flags.Actor = None,
    result: Annotated[
        str | None,
        Option(metavar="JSON|@FILE", help="With complete: the step's result, or the decision's choice."),
    ] = None,
    target: Annotated[
        str | None,
        Option("--app", metavar="APP", help="Check --result against the step's type in this application."),
    ] = None,
    everything: flags.All = False,
    saga: flags.SagaFilter = None,
    step: flags.StepFilter = None,
    labels: flags.LabelFilter = None,
    error_type: ErrorTypeFilter = None,
    rate: Annotated[
        str | None, Option(metavar="N/s", help="Spread the work out at this rate, such as 100/s or 20/m.")
    ] = None,
    dry_run: flags.DryRun = False,
    expected_version: flags.ExpectedVersion = None,
    despite_progress: flags.DespiteProgress = False,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> int:
    """Resolve one escalation, or many at once.

    To see which actions an escalation allows, run: orchestrator escalations ID
    """
    from orchestrator import RunStatus
    from orchestrator.app import internal_api
    from orchestrator.app.escalations import ResolutionInput, escalation_filter

    *named, action = arguments
    check_choice(action, "The last argument, the action,", internal_api.RESOLUTION_ACTIONS)
    flags.check_ids_or_filters(named, everything, saga, step, labels, error_type)
    with load_app(target, db, must_exist=True) as app:
        value = flags.json_value(result, internal_api.max_value_bytes(app), "--result")
        operator = internal_api.default_actor(app) if by is None else by
        flags.check_despite_progress(despite_progress, expected_version)
        resolution = ResolutionInput(
            action,
            operator,
            reason,
            value,
            expected_version,
            despite_progress,
            is_result_omitted=result is None,
        )
        ids = [internal_api.escalation_id(app, each) for each in named] or internal_api.escalation_ids(
            app, escalation_filter(saga, step, flags.labels(labels), error_type, None, MAX_PAGE)
        )
        if result is not None and target is None and not as_json and any(map(internal_api.is_of_run, ids)):
            terminal.print_note("Without --app, the result is not checked against the step's type.")
        if len(named) == 1 and not dry_run and rate is None:
            status = internal_api.resolve_one(app, ids[0], resolution)
            rendered = render_run(status) if isinstance(status, RunStatus) else render_decision(status)
            show(status, lambda _: rendered, as_json)
            return 0
        if expected_version is not None and len(named) != 1:
            raise InvalidInput("--expected-version is that of one run, so it goes with one ID.")
        # Replaying thousands of runs creates many objects but no cycles, so most collections would be wasted.
        gc.set_threshold(100_000)
        outcome = internal_api.resolve_many(app, ids, resolution, rate, dry_run=dry_run)
    show(outcome, lambda _: _render_resolutions(outcome, action, dry_run), as_json)
    if not as_json:
        for escalation_id, why in list(outcome.refused.items())[:MAX_LISTED]:
            terminal.console(sys.stderr).print(text(f"{escalation_id}: {why}"), soft_wrap=True)
    return 3 if outcome.refused else 0


def _render_resolutions(outcome: Resolutions, action: str, dry_run: bool) -> RenderableType:
    count = f"{len(outcome.resolved):,}"
    refused = f", and {len(outcome.refused):,} refused" if outcome.refused else ""
    if not dry_run:
        return text(f"{count} resolved with {action}{refused}.")
    listed, unlisted = outcome.resolved[:MAX_LISTED], outcome.resolved[MAX_LISTED:]
    more = [f"... and {len(unlisted):,} more"] if unlisted else []
    summary = f"{count} would be resolved with {action}{refused}. Nothing was changed."
    return Group(*map(text, [*listed, *more, summary]))


def _render_escalations(page: list[Escalation]) -> RenderableType:
    if not page:
        return text("No open escalations.")
    rows = [
        (each.id, each.saga, _what_failed(each), timestamp(each.at), error_summary(each.report["error"]))
        for each in page
    ]
    hint = text("Read one with: orchestrator escalations ID", "dim")
    return Group(table(("escalation", "saga", "failed", "since", "error"), rows), hint)


def _render_reports(page: list[Escalation]) -> RenderableType:
    return Group(*map(_render_report, page))


def _render_report(escalation: Escalation) -> RenderableType:
    """Formats an escalation's full report, ending with the command that would resolve it."""
    report = escalation.report
    fields = [
        ("escalation", escalation.id),
        ("version", escalation.version),
        ("run", escalation.run_id and f"{escalation.run_id} of saga {escalation.saga}"),
        ("parent", report["parent"]),
        ("input", report["input"]),
        ("failed", _what_failed(escalation)),
        ("item", report["item"]),
        ("arguments", report["arguments"]),
        ("error", error_summary(report["error"])),
        ("why", report["why"]),
    ]
    decided = [
        (each["what"], name_with_actor(each["by"] or "policy", each["via"]), each["reason"])
        for each in report["decided"]
    ]
    tried = [
        (
            each["attempt"],
            each["at"][:19] + "Z",
            each["worker"] and name_with_actor(each["worker"], each["via"]),
            error_summary(each["error"]),
        )
        for each in report["tried"]
    ]
    not_undone = [
        (
            each["step"],
            each["status"],
            each["arguments"],
            each["result"] or ", ".join(map("=".join, each["checkpoints"].items())),
        )
        for each in report["not_undone"]
    ]
    tables = (
        (("decided", "by", "reason"), decided),
        (("tried", "at", "worker", "error"), tried),
        (("not undone", "status", "arguments", "result"), not_undone),
    )
    result_hint = (
        ", the choice" if escalation.decision_id else ", and --app APP to check it against the step's type"
    )
    return Group(
        field_list(fields),
        *(Group(Text(), table(headers, rows)) for headers, rows in tables if rows),
        Text(),
        text(f"orchestrator resolve {escalation.id} {'|'.join(report['actions'])} --reason TEXT", "bold"),
        text(f"With complete, add --result JSON{result_hint}.", "dim"),
        Text(),
    )


def _what_failed(escalation: Escalation) -> str:
    kind, step = escalation.report["failed"], escalation.step
    if escalation.decision_id is not None:
        return f"decision {escalation.decision_id}"
    if step is None:
        return "the run's timeout"
    return f"{kind} {step}" if kind in ("step", "hook") else f"{kind} of {step}"
