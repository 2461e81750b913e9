"""This module holds the commands that start runs: `run`, `start` and `rerun`."""

from __future__ import annotations

import logging
import shlex
import sys
from collections import Counter
from contextlib import redirect_stdout
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Group
from rich.text import Text
from typer import Argument, Option

from orchestrator import argument_parsing
from orchestrator.cli import flags, terminal
from orchestrator.cli.app_loader import load_app
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.cli.formatting import MAX_LISTED, coloured, short_json, table, task_label
from orchestrator.cli.inputs.csv_files import Conventions, DateOrder, DecimalMark
from orchestrator.cli.questions import render_questions
from orchestrator.cli.runs import render_counts, render_runs, spending, why_not_completed
from orchestrator.cli.terminal import show, text
from orchestrator.credential_masking import without_credentials
from orchestrator.errors import InvalidInput

if TYPE_CHECKING:
    from orchestrator import Debounce, Event, Orchestrator, RunStatus
    from orchestrator.app.question_reports import QuestionReport
    from orchestrator.app.start import StartRequest

# The progress bar checks this many open runs at a time. Workers take older runs first, so the runs that end
# next are among the oldest.
_PROGRESS_WINDOW = 1_000
# Beyond this many items of one step, `run` prints no line for an item that starts or completes.
_MAX_ITEMS_SHOWN = 20
_RERUN_PAGE = 1_000
_STATE_WIDTH = 10
_STATE_AFTER = {
    "TaskDeferred": "retry",
    "WaitStarted": "waiting",
    "ChildSpawned": "spawned",
    "LeaseExpired": "expired",
    "LateResult": "late",
    "LateEnding": "late",
    "StepSkipped": "skipped",
    "TaskCancelled": "cancelled",
    "TaskEscalated": "escalated",
    "WorkCommitted": "committed",
}

SagaName = Annotated[str, Argument(metavar="SAGA", help="The name of the saga to start.")]
Input = Annotated[
    str | None, Option(metavar="JSON|@FILE", help="The run's input, as JSON or as @ and a JSON file's name.")
]
NewRunId = Annotated[
    str | None,
    Option(
        "--id",
        metavar="ID",
        help="The run's id. An id is started only once, so the command becomes safe to repeat. "
        "With --each, give a prefix, or a template such as 'order-{field}'.",
    ),
]
Each = Annotated[
    str | None, Option(metavar="FILE", help="Start one run for each row of a CSV, JSON or JSON Lines file.")
]
Labels = Annotated[
    list[str] | None,
    Option("--label", metavar="NAME=VALUE", help="A label to find the run by later. Repeatable."),
]
Budget = Annotated[
    list[str] | None,
    Option(
        metavar="NAME=AMOUNT",
        help="The most that each run and its descendants may spend, such as tokens=1000. Repeatable.",
    ),
]
Dates = Annotated[
    DateOrder | None,
    Option(metavar="dmy|mdy", help="Whether the day or the month is first in a CSV date such as 01/02/2026."),
]
Decimal = Annotated[
    DecimalMark | None, Option(metavar="point|comma", help="The decimal mark of the numbers in a CSV file.")
]

commands = CommandSet(Panel.START)


@commands.add(
    """orchestrator run checkout.py checkout\n--input '{"item": "book", "cents": 1200}'""",
    "orchestrator run checkout.py checkout --each orders.csv",
)
def run(
    target: flags.App,
    saga: SagaName,
    input: Input = None,
    id: NewRunId = None,
    each: Each = None,
    labels: Labels = None,
    budget: Budget = None,
    dates: Dates = None,
    decimal: Decimal = None,
    policies: flags.Policies = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> int:
    """Start a run, execute it in this process, and show its steps.

    No separate worker is needed. The command returns when the run ends, or when the run needs something
    from outside, such as a signal, an answer or an operator.
    """
    from orchestrator.app import internal_api
    from orchestrator.app.question_reports import report_of

    _check_one_source(input, each)
    run_labels, limits = flags.labels(labels), flags.named_values(budget, "--budget")
    # With --json, whatever the user's code prints goes to standard error.
    with redirect_stdout(sys.stderr if as_json else sys.stdout), load_app(target, db, policies) as app:
        requests = _read_requests(app, saga, input, each, id, Conventions(dates, decimal))
        ids = internal_api.start_runs(app, saga, requests, run_labels, ignore_delay=True, budget=limits)
        terminal.show_logs(logging.ERROR)
        if each is None:
            _execute_one(app, ids[0], silent=as_json)
        else:
            _execute_many(app, ids, silent=as_json)
        statuses = internal_api.run_statuses(app, ids)
        asked = app.questions(run=ids[0], limit=MAX_LISTED) if each is None and not as_json else []
    if each is None:
        show(statuses[0], _render_outcome, as_json)
        if asked:
            _print_how_to_answer(list(map(report_of, asked)), ids[0], target, db)
        return int(statuses[0].status != "completed")
    show(statuses, _render_outcomes, as_json)
    return int(any(status.ended_at is None for status in statuses))


@commands.add(
    """orchestrator start checkout.py checkout --id order-7\n--input '{"item": "book", "cents": 1200}'""",
    "orchestrator start checkout.py checkout --each orders.csv --id order",
    """orchestrator start checkout.py checkout --debounce ana --period 5s\n"""
    """--input '{"item": "book", "cents": 1200}'""",
)
def start(
    target: flags.App,
    saga: SagaName,
    input: Input = None,
    id: NewRunId = None,
    each: Each = None,
    labels: Labels = None,
    budget: Budget = None,
    dates: Dates = None,
    decimal: Decimal = None,
    policies: flags.Policies = None,
    delay: Annotated[
        str | None, Option(metavar="DURATION", help="Wait this long, such as 2h, before the first step.")
    ] = None,
    debounce: Annotated[
        str | None,
        Option(metavar="KEY", help="Make a burst of starts with this key give one run, with the last input."),
    ] = None,
    period: Annotated[
        str | None,
        Option(metavar="DURATION", help="With --debounce: begin after this long without another start."),
    ] = None,
    max_wait: Annotated[
        str | None,
        Option(metavar="DURATION", help="With --debounce: begin at most this long after the first start."),
    ] = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Start a run for workers to execute, and print its id."""
    from orchestrator.app import internal_api

    _check_one_source(input, each)
    run_labels, delay_s = flags.labels(labels), flags.duration(delay, "--delay")
    burst, limits = _debounce(debounce, period, max_wait, each), flags.named_values(budget, "--budget")
    # Whatever the user's code prints goes to standard error, so that a script can read the ids.
    with redirect_stdout(sys.stderr), load_app(target, db, policies) as app:
        requests = _read_requests(app, saga, input, each, id, Conventions(dates, decimal))
        ids = internal_api.start_runs(app, saga, requests, run_labels, delay_s, debounce=burst, budget=limits)
        statuses = internal_api.run_statuses(app, ids) if as_json else []
    if as_json:
        terminal.print_json(statuses[0] if each is None else statuses)
    else:
        terminal.print_ids(ids)


@commands.add("orchestrator rerun order-7", "orchestrator rerun --status compensated --since 2h --dry-run")
def rerun(
    runs: Annotated[
        list[str] | None, Argument(metavar="[RUN]...", help="The ids of the runs to start again.")
    ] = None,
    target: Annotated[
        str | None,
        Option(
            "--app",
            metavar="APP",
            help="Use the highest version of each saga in this application. "
            "Default: the version that the earlier run used.",
        ),
    ] = None,
    id: Annotated[
        str | None,
        Option("--id", metavar="ID", help="The new run's id, which makes a single rerun safe to repeat."),
    ] = None,
    everything: flags.All = False,
    status: flags.StatusFilter = None,
    saga: flags.SagaFilter = None,
    labels: flags.LabelFilter = None,
    since: flags.Since = None,
    policies: flags.Policies = None,
    dry_run: flags.DryRun = False,
    expected_version: flags.ExpectedVersion = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Start new runs with the same inputs as earlier runs.

    Either all the new runs start, or none does. A run that you name alone is always rerun. When you select
    several, those that were rerun before are skipped, so the command is safe to repeat.
    """
    from orchestrator.app import internal_api

    named = runs or []
    flags.check_ids_or_filters(named, everything, status, saga, labels, since)
    is_single = len(named) == 1
    if id is not None and not is_single:
        raise InvalidInput("--id names one new run, so it goes with one RUN.")
    if expected_version is not None and not is_single:
        raise InvalidInput("--expected-version is that of one run, so it goes with one RUN.")
    with load_app(target, db, policies, must_exist=True) as app:
        if expected_version is not None:
            internal_api.check_version(app.get(named[0]), expected_version)
        selected = list(dict.fromkeys(app.get(each).id for each in named)) or _matching_root_runs(
            app,
            since=argument_parsing.age_or_time(since, "--since"),
            status=status or None,
            saga=saga,
            labels=flags.labels(labels),
        )
        reruns = (
            internal_api.prepare_rerun(app, selected[0], id)
            if is_single
            else internal_api.prepare_bulk_rerun(app, selected)
        )
        if skipped := len(selected) - len(reruns.originals):
            terminal.print_note(
                f"Passed over {skipped:,}: rerun before, or itself a rerun that is open or completed. "
                "To rerun such a run, name it alone."
            )
        if dry_run:
            originals = internal_api.run_statuses(app, reruns.originals)
            summary = text(f"{len(originals):,} would be rerun. Nothing was changed.")
            show(originals, lambda _: Group(render_runs(originals), summary), as_json)
            return
        started = internal_api.run_statuses(app, reruns.start())
    if as_json:
        terminal.print_json(started[0] if is_single else started)
    else:
        terminal.print_ids(each.id for each in started)


def _check_one_source(input: str | None, each: str | None) -> None:
    if input is not None and each is not None:
        raise InvalidInput("Give --input for one run or --each for many, not both.")


def _debounce(key: str | None, period: str | None, max_wait: str | None, each: str | None) -> Debounce | None:
    """Returns what `--debounce`, `--period` and `--max-wait` ask for, or None if they were not given."""
    from orchestrator import Debounce

    if key is None:
        if period is not None or max_wait is not None:
            raise InvalidInput("--period and --max-wait go with --debounce KEY.")
        return None
    if (period_s := flags.duration(period, "--period")) is None:
        raise InvalidInput("--debounce needs --period, the time without another start that ends a burst.")
    if each is not None:
        raise InvalidInput("--debounce starts one run, so it does not go with --each.")
    return Debounce(key, period_s, flags.duration(max_wait, "--max-wait"))


def _read_requests(
    app: Orchestrator,
    saga: str,
    input: str | None,
    each: str | None,
    id: str | None,
    conventions: Conventions,
) -> list[StartRequest]:
    """Returns the input and the id of each run that `--input` or `--each` asks for."""
    from orchestrator.app import internal_api
    from orchestrator.app.start import StartRequest
    from orchestrator.cli.inputs.run_inputs import read_requests

    codec = internal_api.input_codec(app, saga)
    if each is None:
        return [StartRequest(flags.json_value(input, internal_api.max_value_bytes(app)), id, "The input")]
    return read_requests(each, codec, id, conventions)


def _matching_root_runs(app: Orchestrator, **filters: Any) -> list[str]:
    """Returns the ids of the matching runs to rerun, oldest first.

    Child runs are left out, because the rerun of a parent starts children of its own.
    """
    ids, after = list[str](), None
    while page := app.runs(**filters, after=after, limit=_RERUN_PAGE):
        ids += [status.id for status in page if status.parent is None]
        after = page[-1].id
    return ids[::-1]


def _execute_one(app: Orchestrator, run_id: str, *, silent: bool) -> None:
    """Executes one run in this process, and prints a line whenever one of its tasks changes state."""
    from orchestrator.app import internal_api, worker_processes

    handle, console, version = app.get(run_id), terminal.console(), 0
    # A function is claimed again after each step that it calls, which would repeat its last line.
    last_lines: dict[int, Text] = {}

    def print_new_events() -> bool:
        nonlocal version
        for event in () if silent else handle.events(after=version):
            version = event.version
            if (line := _progress_line(event)) and not (
                event.type == "TaskClaimed" and line == last_lines.get(event.data["task"])
            ):
                last_lines[event.data["task"]] = line
                console.print(line, soft_wrap=True)
        return False

    worker_processes.work_with_progress(app, print_new_events, run_id)
    for following in internal_api.runs_after(app, run_id):
        worker_processes.work_with_progress(app, print_new_events, following)


def _execute_many(app: Orchestrator, ids: list[str], *, silent: bool) -> None:
    """Executes runs in this process, and shows a progress bar of how many have ended."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    from orchestrator.app import internal_api, worker_processes

    open_runs, outcomes = dict.fromkeys(ids), Counter[str]()
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    with Progress(
        *columns, console=terminal.console(sys.stderr), disable=silent, redirect_stdout=False
    ) as progress:
        bar = progress.add_task("", total=len(open_runs))

        def update_bar() -> bool:
            """Counts the runs that have ended since the last call. Returns whether all have ended."""
            while True:
                ended = internal_api.ended_runs(app, list(islice(open_runs, _PROGRESS_WINDOW)))
                for run_id in ended:
                    del open_runs[run_id]
                outcomes.update(ended.values())
                if len(ended) < _PROGRESS_WINDOW // 2:
                    break
            tally = ", ".join(f"{count:,} {status}" for status, count in outcomes.most_common())
            progress.update(bar, completed=outcomes.total(), description=tally)
            return not open_runs

        if not update_bar():
            worker_processes.work_with_progress(app, update_bar)


def _progress_line(event: Event) -> Text | None:
    """Returns the line that `orchestrator run` prints for an event: the task's state, name and any detail."""
    from orchestrator.events.descriptions import describe_event

    state, data = _new_task_state(event), event.data
    if state is None:
        return None
    if state == "failed":
        detail = describe_event(event).reason
    elif state == "retry":
        detail = describe_event(event).sentence()
    elif state == "waiting":
        detail = f"for {_awaited(data)}"
    elif state == "spawned":
        detail = data["child"]
    else:
        detail = f"attempt {data['attempt']}" if event.type == "TaskClaimed" and data["attempt"] > 1 else ""
    task = task_label(data["step"], "do", data["index"])
    return text(" " * (_STATE_WIDTH - len(state))) + coloured(state) + text(f"  {task}  {detail}".rstrip())


def _awaited(wait: dict[str, Any]) -> str:
    """Says what a task waits for, given the data of its `WaitStarted` event."""
    if wait["kind"] == "undo":
        return "the undo of a scope"
    if wait["kind"] == "question":
        return f"an answer to: {wait['question']['text']}"
    if wait["kind"] == "entity":
        return f"run {wait['topic']}, a call of an entity"
    sources = [
        *(f"signal {name}" for name in wait["signals"]),
        *(["its calls"] if wait["calls"] else []),
        *(["its children"] if wait["children"] else []),
    ]
    joined = (" and " if wait["kind"] == "gather" else " or ").join(sources)
    # A wait that was given no name has one such as "sleep 1".
    name = wait["topic"] or wait["signal"] or wait["name"].removeprefix(f"{wait['kind']} ")
    return joined or f"{wait['kind']} {name}"


def _new_task_state(event: Event) -> str | None:
    """Returns one word for the state that an event puts its task in, or None if the event is not shown."""
    data = event.data
    # A function that waits only for its calls needs no line, since each of those calls has its own.
    if event.emitted or (event.type == "WaitStarted" and data["kind"] == "outcomes"):
        return None
    if data.get("role") == "wait" and event.type != "WaitStarted":
        return None
    if event.type == "TaskCompleted" and data["continues"]:
        return "continued"
    if event.type == "TaskFailed":
        return "retry" if data["then"] == "retry" else "failed"
    if event.type not in ("TaskClaimed", "TaskCompleted"):
        return _STATE_AFTER.get(event.type)
    if data["role"] == "prepare" or (data["index"] or 0) >= _MAX_ITEMS_SHOWN:
        return None
    if event.type == "TaskCompleted":
        return "undone" if data.get("compensation") else "done"
    return "undoing" if data.get("compensation") else "fallback" if data["role"] == "fallback" else "running"


def _render_outcome(status: RunStatus) -> Text:
    detail = why_not_completed(status)
    if status.status == "completed":
        result = next(reversed(status.steps.values())).result
        detail = None if result is None else f"result {short_json(result)}"
    spent = f", and has spent {spending(status)}" if status.spent else ""
    ending = (f" ({detail})" if detail else "") + spent
    return text(f"Run {status.id} is ") + coloured(status.status) + text(ending)


def _print_how_to_answer(asked: list[QuestionReport], run_id: str, target: str, db: str | None) -> None:
    """Prints the questions at which a run has stopped, and the commands that let it go on."""
    database = "" if db is None else f" --db {shlex.quote(without_credentials(db))}"
    questions = render_questions(asked, f" --app {shlex.quote(target)}{database}")
    go_on = text(f"After the answer, start a worker, or repeat this command with --id {shlex.quote(run_id)}.")
    terminal.console().print(Group(Text(), questions, go_on))


def _render_outcomes(statuses: list[RunStatus]) -> Group:
    """Lists the runs that did not complete, and then counts all the runs by status."""
    # The runs that are still open come first, since they need attention.
    incomplete = sorted(
        (each for each in statuses if each.status != "completed"), key=lambda each: each.ended_at is not None
    )
    rows = [(each.id, coloured(each.status), why_not_completed(each)) for each in incomplete[:MAX_LISTED]]
    unlisted = len(incomplete) - len(rows)
    more = text(f"... and {unlisted:,} more. List them with: orchestrator runs --status STATUS")
    return Group(
        *([table(("run", "status", "cause"), rows)] if rows else []),
        *([more] if unlisted else []),
        render_counts(Counter(each.status for each in statuses)),
    )
