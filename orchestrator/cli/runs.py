"""This module holds the commands that show and control runs.

They are `status`, `result`, `published`, `runs`, `signal` and `cancel`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Group, RenderableType
from rich.text import Text
from typer import Argument, Option

from orchestrator import argument_parsing
from orchestrator.cli import flags, terminal
from orchestrator.cli.app_loader import open_database
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.cli.formatting import (
    coloured,
    field_list,
    short_json,
    table,
    table_or,
    task_label,
    timestamp,
)
from orchestrator.cli.queues import render_queues
from orchestrator.cli.terminal import show, text
from orchestrator.cli.workers import render_workers
from orchestrator.clock import now_us
from orchestrator.durations import in_words, to_us
from orchestrator.errors import InvalidInput, did_you_mean
from orchestrator.text import counted, name_with_actor

if TYPE_CHECKING:
    from orchestrator import Moment, Orchestrator, RunStatus, StepStatus, TaskThen

_MAX_STEPS_SHOWN = 200

commands = CommandSet(Panel.CONTROL)


@commands.add("orchestrator status", "orchestrator status order-7")
def status(
    run: Annotated[
        str | None, Argument(metavar="[RUN]", help="The run's id. Default: summarise the whole system.")
    ] = None,
    at: Annotated[
        str | None,
        Option(metavar="TIME", help="Show the state at an earlier time, such as 2026-03-01T09:30:00Z."),
    ] = None,
    limit: Annotated[int, Option(metavar="N", help="With --at: list at most this many tasks.")] = 100,
    archive: flags.Archive = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Show one run, or a summary of all runs, queues and workers."""
    from orchestrator.app import internal_api

    with open_database(db, None if at is None else archive) as app:
        if run is not None:
            handle = app.get(run)
            show(
                handle.status() if at is None else handle.replay(argument_parsing.point(at, "--at")),
                partial(render_run, entity=internal_api.entity_of(handle)),
                as_json,
            )
        elif at is None:
            _show_summary(app, as_json)
        else:
            moment = app.replay(argument_parsing.time(at, "--at"), limit=limit)
            show(moment, _render_moment, as_json)
            if to_us(moment.at) > now_us():
                terminal.print_note("That time is yet to come, so this is the current state.")


@commands.add("orchestrator result order-7 --timeout 30s")
def result(
    run: flags.RunId,
    of: Annotated[
        str | None,
        Option(metavar="STEP", help="Print the result of this step or call, such as charge or charge#2."),
    ] = None,
    timeout: flags.Timeout = None,
    artifacts: flags.Artifacts = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Wait for a run to complete, and print its result as JSON.

    A worker must execute the run. If the run does not complete, the command says why and exits with 1.
    """
    from orchestrator.app import internal_api

    timeout_s = flags.duration(timeout, "--timeout")
    with open_database(db, None, artifacts) as app:
        terminal.print_json(internal_api.result_as_json(app.get(run), of, timeout_s), one_line=True)


@commands.add("orchestrator published order-7", "orchestrator published order-7 receipt --timeout 30s")
def published(
    run: flags.RunId,
    name: Annotated[
        str | None,
        Argument(metavar="[NAME]", help="The value to wait for, and to print as JSON. Default: list all."),
    ] = None,
    timeout: flags.Timeout = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Show the values that a run has published, or wait for one."""
    from orchestrator.app import internal_api

    if timeout is not None and name is None:
        raise InvalidInput("--timeout goes with NAME, which says what to wait for.")
    with open_database(db) as app:
        if name is None:
            show(internal_api.published_values(app, run), _render_published, as_json)
        else:
            value = app.get(run).published(name, flags.duration(timeout, "--timeout"))
            terminal.print_json(value, one_line=True)


@commands.add("orchestrator runs --saga checkout --status escalated --since 2h")
def runs(
    status: flags.StatusFilter = None,
    saga: flags.SagaFilter = None,
    labels: flags.LabelFilter = None,
    waiting_for: Annotated[
        str | None, Option(metavar="SIGNAL", help="List only the runs that are waiting for this signal.")
    ] = None,
    parent: Annotated[str | None, Option(metavar="RUN", help="List only the child runs of this run.")] = None,
    since: flags.Since = None,
    until: flags.Until = None,
    after: flags.AfterId = None,
    limit: flags.Limit = 100,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """List runs, newest first."""
    with open_database(db) as app:
        page = app.runs(
            since=argument_parsing.age_or_time(since, "--since"),
            until=argument_parsing.age_or_time(until, "--until"),
            status=status or None,
            saga=saga,
            labels=flags.labels(labels),
            waiting_for=waiting_for,
            parent=parent,
            after=after,
            limit=limit,
        )
    show(page, render_runs, as_json)
    terminal.hint_next_page(page, limit, as_json)


@commands.add("""orchestrator signal order-7 approval --payload '{"approved": true}'""")
def signal(
    run: flags.RunId,
    name: Annotated[str, Argument(metavar="NAME", help="The signal's name.")],
    payload: Annotated[
        str | None, Option(metavar="JSON|@FILE", help="The value that the step receives from ctx.wait_for.")
    ] = None,
    id: Annotated[
        str | None,
        Option("--id", metavar="ID", help="An id for the signal, which makes the command safe to repeat."),
    ] = None,
    by: flags.Actor = None,
    expected_version: flags.ExpectedVersion = None,
    despite_progress: flags.DespiteProgress = False,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Send a signal to a run.

    A signal is a named message that a step can wait for. The run keeps the signal until a step does.
    """
    from orchestrator.app import internal_api

    with open_database(db) as app:
        handle = app.get(run)
        # A wait for the first of several signals is described as "one or other".
        waits = (handle.status().waiting_for or "").split("; ")
        awaited = [*waits, *(each for wait in waits for each in wait.split(" or "))]
        value = flags.json_value(payload, internal_api.max_value_bytes(app), "--payload")
        flags.check_despite_progress(despite_progress, expected_version)
        handle.signal(
            name, value, id=id, by=by, expected_version=expected_version, despite_progress=despite_progress
        )
        if name not in awaited and (hint := did_you_mean(name, awaited)):
            terminal.print_note(f"Signal {name!r} is kept, but no step waits for it now.{hint}")
        show(handle.status(), render_run, as_json)


@commands.add("orchestrator cancel order-7 --reason 'The customer asked us to'")
def cancel(
    run: flags.RunId,
    reason: flags.Reason = "",
    expected_version: flags.ExpectedVersion = None,
    despite_progress: flags.DespiteProgress = False,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Stop a run and its child runs, and have workers undo them."""
    flags.check_despite_progress(despite_progress, expected_version)
    with open_database(db) as app:
        handle = app.get(run)
        handle.cancel(reason, expected_version=expected_version, despite_progress=despite_progress)
        show(handle.status(), render_run, as_json)


def render_run(run: RunStatus, entity: tuple[str, str] | None = None) -> RenderableType:
    """Formats one run in full: its fields, and then a table of its steps and calls.

    `entity` has the name and key of the entity whose handler the run executes.
    """
    fields = [
        ("run", run.id),
        ("parent", run.parent),
        ("entity", entity and " ".join(entity)),
        ("saga", f"{run.saga} (version {run.saga_version})"),
        ("status", coloured(run.status) + text(f" at version {run.version}")),
        ("input", short_json(run.input)),
        ("labels", ", ".join(f"{name}={label}" for name, label in run.labels.items())),
        ("started", timestamp(run.created_at)),
        ("ended", run.ended_at and timestamp(run.ended_at)),
        ("waiting for", run.waiting_for),
        ("spent", spending(run)),
        ("unconsumed signals", ", ".join(f"{name} ({n:,})" for name, n in run.unconsumed_signals.items())),
        ("error", _error_text(run)),
    ]
    shown = _steps_to_show(run.steps)
    steps = [
        (
            name,
            coloured(step.status)
            + text(_step_progress(step))
            + text(" (a late result differs)" if step.disputed else "", "red"),
            step.attempts or "",
            step.owner and name_with_actor(step.owner, step.via),
            str(step.error) if step.error else "" if step.result is None else short_json(step.result),
        )
        for name, step in shown.items()
    ]
    headers = "step", "status", "attempts", "owner", "result or error"
    left_out = Counter(step.status for name, step in run.steps.items() if name not in shown)
    tally = ", ".join(f"{count:,} {name}" for name, count in left_out.most_common())
    more = [text(f"... and {left_out.total():,} more ({tally}). --json has them all.")] if left_out else []
    return Group(field_list(fields), Text(), table(headers, steps), *more)


def render_runs(statuses: Sequence[RunStatus]) -> RenderableType:
    """Formats runs as a table with one row for each."""
    rows = [
        (each.id, each.saga, coloured(each.status), timestamp(each.created_at), why_not_completed(each))
        for each in statuses
    ]
    headers = "run", "saga", "status", "started", "cause"
    if any(spent := list(map(spending, statuses))):
        return table((*headers, "spent"), [(*row, each) for row, each in zip(rows, spent, strict=True)])
    return table_or("No runs.", headers, rows)


def render_counts(by_status: Counter[str]) -> Text:
    """Formats the number of runs with each status, as in `3 runs: 2 completed, 1 running`."""
    parts = [text(f"{count:,} ") + coloured(name) for name, count in by_status.most_common()]
    return text(counted(by_status.total(), "run") + (": " if parts else "")) + text(", ").join(parts)


def spending(run: RunStatus) -> str:
    """Says what a run and its descendants have spent, as in `tokens 120 of 1,000, requests 2`."""
    return ", ".join(
        f"{name} {_amount(run.spent.get(name, 0))}"
        + (f" of {_amount(run.budget[name])}" if name in run.budget else "")
        for name in run.budget | run.spent
    )


def _amount(amount: float) -> str:
    return f"{amount:,}" if isinstance(amount, int) else f"{amount:,.12g}"


def why_not_completed(run: RunStatus) -> str | None:
    """Returns the run's error, or else what the run is waiting for."""
    return _error_text(run) or (run.waiting_for and f"waiting for {run.waiting_for}")


def _steps_to_show(steps: dict[str, StepStatus]) -> dict[str, StepStatus]:
    """Returns a run's steps and calls in order. Of many, it keeps the first, last, failed and open."""
    if len(steps) <= _MAX_STEPS_SHOWN:
        return steps
    names, part = list(steps), _MAX_STEPS_SHOWN // 5
    failed = [name for name, step in steps.items() if step.error or step.status == "escalated"]
    active = [name for name, step in steps.items() if step.status in ("running", "waiting", "compensating")]
    kept = {*names[:part], *failed[-part:], *active[:part], *names[-part:]}
    return {name: step for name, step in steps.items() if name in kept}


def _render_published(values: dict[str, Any]) -> RenderableType:
    rows = [(name, short_json(value)) for name, value in values.items()]
    return table_or("The run has published nothing.", ("name", "value"), rows)


def _error_text(run: RunStatus) -> str:
    if run.error is None:
        return ""
    return f"{run.error.step}: {run.error}" if run.error.step else str(run.error)


def _step_progress(step: StepStatus) -> str:
    """Returns a fan-out step's count of items by status, or else the progress that the step has reported."""
    if step.items is not None:
        return f" ({', '.join(f'{count:,} {name}' for name, count in step.items.items()) or 'no items'})"
    if step.progress:
        return f" ({' of '.join(f'{each:g}' for each in step.progress if each is not None)})"
    return ""


def _show_summary(app: Orchestrator, as_json: bool) -> None:
    from orchestrator.app import internal_api, question_reports

    counts, queues, workers = internal_api.count_runs(app), app.queues(), app.workers()
    asked = question_reports.count_open(app)
    hint = [text(f"{counted(asked, 'open question')}. See: orchestrator questions")] if asked else []
    summary = Group(render_counts(counts), *hint, "", render_queues(queues), "", render_workers(workers))
    show(
        {"runs": counts, "questions": asked, "queues": queues, "workers": workers}, lambda _: summary, as_json
    )


def _render_moment(moment: Moment) -> RenderableType:
    """Formats the runs, queues, workers and tasks of the whole system at an earlier time."""
    queues = [
        (
            each.name,
            coloured("paused") if each.paused else "",
            each.ready,
            each.running,
            each.delayed,
            each.waiting,
            each.escalated,
        )
        for each in moment.queues
    ]
    workers = [(name_with_actor(each.name, each.via), each.state, each.running) for each in moment.workers]
    held = sum(each.running for each in moment.queues)
    queued = sum(each.ready + each.delayed + each.waiting + each.escalated for each in moment.queues)
    return Group(
        text(f"At {timestamp(moment.at, 'auto')}, ") + render_counts(Counter(moment.runs)),
        Text(),
        table_or(
            "No queue had work.", ("queue", "", "ready", "running", "delayed", "waiting", "escalated"), queues
        ),
        Text(),
        table_or("No worker was there.", ("worker", "state", "held"), workers),
        *_render_past_tasks(moment.at, moment.held, held, "held by"),
        *_render_past_tasks(moment.at, moment.queued, queued, "backlog of"),
    )


def _render_past_tasks(
    at: datetime, tasks: Sequence[TaskThen], total: int, worker_header: str
) -> list[RenderableType]:
    if not total:
        return []
    rows = [
        (
            each.run_id,
            task_label(each.step, each.role, each.item),
            each.queue,
            coloured(each.status),
            each.attempt or "",
            each.worker and name_with_actor(each.worker, each.via),
            in_words((at - each.since).total_seconds()),
        )
        for each in tasks
    ]
    headers = "run", "step", "queue", "status", "try", worker_header, "for"
    more = [text(f"... and {total - len(rows):,} more. See --limit.")] if total > len(rows) else []
    return [Text(), table(headers, rows, no_wrap=("status", "try", "for")), *more]
