"""This module holds the commands that read the event log to show what happened.

They are `explain`, `brief`, `replay`, `events` and `artifact`.
"""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import Console, Group, RenderableType
from rich.text import Text
from typer import Argument, Option

from orchestrator import argument_parsing
from orchestrator.cli import flags, terminal
from orchestrator.cli.app_loader import open_database
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.cli.formatting import (
    coloured,
    error_summary,
    short_json,
    table,
    table_or,
    task_label,
    timestamp,
)
from orchestrator.cli.runs import render_run
from orchestrator.cli.terminal import print_json, show, text
from orchestrator.durations import in_words
from orchestrator.errors import InvalidInput, did_you_mean
from orchestrator.limits import MAX_POSITION, check_int
from orchestrator.text import name_with_actor

if TYPE_CHECKING:
    from orchestrator import Change, Event, Explanation, Frame, Span

_MIN_BAR_CELLS = 8
_MAX_BAR_CELLS = 30
_MAX_PATH_SHOWN = 30
# These fields of an event hold a user's value, which is worth showing even if it is empty, zero or false.
_USER_VALUE_FIELDS = "input", "result", "value", "payload", "choice", "cost"

commands = CommandSet(Panel.HISTORY)


@commands.add("orchestrator explain order-7")
def explain(
    run: flags.RunId,
    mermaid: Annotated[
        bool, Option("--mermaid", help="Print only the graph of the run's steps, as a Mermaid flowchart.")
    ] = False,
    archive: flags.Archive = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Say why a run is in its current state, and what took time."""
    with open_database(db, archive) as app:
        if mermaid:
            _print_text(app.get(run).mermaid(), as_json)
        else:
            show(app.get(run).explain(), _render_explanation, as_json)


@commands.add("orchestrator brief order-7 --max-chars 500")
def brief(
    run: flags.RunId,
    max_chars: Annotated[int, Option(metavar="N", help="The summary's greatest length.")] = 2000,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Summarise a run briefly, for a language model's prompt."""
    with open_database(db) as app:
        _print_text(app.get(run).brief(max_chars), as_json)


@commands.add("orchestrator replay order-7 --at 2", "orchestrator replay order-7 --step")
def replay(
    run: flags.RunId,
    at: Annotated[
        str | None,
        Option(metavar="VERSION|TIME", help="The point to show the run at. Default: its latest event."),
    ] = None,
    start: Annotated[
        str | None,
        Option("--from", metavar="VERSION|TIME", help="Show only what changed between this point and --at."),
    ] = None,
    step: Annotated[
        bool, Option("--step", help="Go through the events one by one, and show what each changed.")
    ] = False,
    archive: flags.Archive = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Show a run as it was at an earlier point.

    The state is computed from the run's events, and no step is executed. Version N is the point just after
    the run's Nth event.
    """
    from orchestrator.app import internal_api

    first, last = argument_parsing.point(start, "--from"), argument_parsing.point(at, "--at")
    with open_database(db, archive) as app:
        handle = app.get(run)
        if step:
            _step_through(internal_api.iter_frames(handle, first, last), as_json)
        elif first is None:
            show(handle.replay(last), render_run, as_json)
        else:
            show(handle.diff(first, last), _render_changes, as_json)


@commands.add("orchestrator events order-7", "orchestrator events --type TaskFailed --since 1h --follow")
def events(
    run: Annotated[
        str | None, Argument(metavar="[RUN]", help="The run's id. Default: the whole event log.")
    ] = None,
    after: Annotated[int, Option(metavar="POSITION", help="Start after this position in the log.")] = 0,
    follow: Annotated[bool, Option("--follow", help="Keep printing new events, until Ctrl-C.")] = False,
    types: Annotated[
        list[str] | None,
        Option("--type", metavar="TYPE", help="Filter by the event's type, such as TaskFailed. Repeatable."),
    ] = None,
    worker: Annotated[
        str | None,
        Option(metavar="NAME", help="Print only the events that this worker wrote or is named in."),
    ] = None,
    step: flags.StepFilter = None,
    since: flags.Since = None,
    until: flags.Until = None,
    labels: flags.LabelFilter = None,
    archived: Annotated[
        bool,
        Option("--archived", help="Include the events that were compacted. With RUN, they always are."),
    ] = False,
    archive: flags.Archive = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Print the event log, or the events of one run."""
    from orchestrator.app import internal_api

    check_int(after, "--after", 0, MAX_POSITION)
    if run is not None and labels:
        raise InvalidInput("--label picks runs, so it does not go with a RUN.")
    console, found_any = terminal.console(), False
    with open_database(db, archive) as app:
        matching = internal_api.iter_events(
            app,
            run,
            after=after,
            types=types or None,
            worker=worker,
            step=step,
            since=argument_parsing.age_or_time(since, "--since"),
            until=argument_parsing.age_or_time(until, "--until"),
            labels=flags.labels(labels),
            archived=archived,
            follow=follow,
        )
        if run is None and not archived and (position := internal_api.last_archived_position(app)) > after:
            terminal.print_note(f"Some events up to position {position} are archived. --archived adds them.")
        for event in matching:
            found_any = True
            print_event(console, event, as_json)
    if not found_any:
        known = internal_api.event_types()
        for name in types or ():
            if name not in known:
                terminal.print_note(f"{name!r} is none of the engine's types.{did_you_mean(name, known)}")


@commands.add('orchestrator artifact "$HASH" > result.json')
def artifact(
    hash: Annotated[
        str, Argument(metavar="HASH", help="The hash that a status or an event shows in place of the result.")
    ],
    artifacts: flags.Artifacts = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Print a step's result that was too large for the event log.

    Such a result is stored in a file, which is called an artifact. It is always printed as JSON.
    """
    from orchestrator.app import internal_api

    reference = internal_api.artifact_reference(hash)
    with open_database(db, None, artifacts) as app:
        print_json(app.artifact(reference), one_line=True)


def print_event(console: Console, event: Event, as_json: bool) -> None:
    """Prints an event on one line."""
    if as_json:
        print_json(event, one_line=True)
    else:
        console.print(_render_event(event), soft_wrap=True)


def _print_text(content: str, as_json: bool) -> None:
    if as_json:
        print_json(content)
    else:
        print(terminal.safe_lines(content))


def _step_through(frames: Iterable[Frame], as_json: bool) -> None:
    """Prints each event with what it changed. On a terminal, it waits for Enter between events."""
    console, pauses = terminal.console(), sys.stdin.isatty() and sys.stdout.isatty()
    for number, frame in enumerate(frames):
        if as_json:
            print_json(frame, one_line=True)
            continue
        if number and pauses:
            console.print(text("Enter: next, c: all the rest, q: quit ", "dim"), end="")
            answer = (sys.stdin.readline() or "q").strip().lower()
            if answer == "q":
                return
            pauses = answer != "c"
        console.print(_render_frame(frame), soft_wrap=True)


def _render_event(event: Event) -> Text:
    """Formats an event as one line that lists its fields, without the fields that are not set."""
    head = f"{event.position:>6}  {timestamp(event.at, 'microseconds')}  {event.stream} v{event.version}  "
    data = dict(event.data)
    if not event.emitted:
        data["error"] = data.get("error") and error_summary(data["error"])
        data["role"] = data.get("role") not in ("do", "undo") and data.get("role")
        # These serve only to replay a function, and a step's settings would fill several lines.
        data |= dict.fromkeys(
            ("place", "required", "asked", *(["plan"] if event.type == "StepCalled" else []))
        )
    fields = [
        f"{name}={short_json(value)}"
        for name, value in data.items()
        if value or event.emitted or name in _USER_VALUE_FIELDS or (name, value) == ("index", 0)
    ]
    return text(head, "dim") + text(event.type, "bold") + text(f"  {' '.join(fields)}  by {event.actor}")


def _render_frame(frame: Frame) -> Text:
    lines = [
        text(f"        {_changed_object(each)} {each.field}: ")
        + _changed_value(each, each.before)
        + text(" -> ")
        + _changed_value(each, each.after)
        for each in frame.changes
    ]
    return Text("\n").join([_render_event(frame.event), *lines])


def _render_changes(changes: Sequence[Change]) -> RenderableType:
    rows = [
        (
            _changed_object(each),
            each.field,
            _changed_value(each, each.before),
            _changed_value(each, each.after),
        )
        for each in changes
    ]
    return table_or("Nothing differs.", ("of", "field", "from", "to"), rows)


def _changed_object(change: Change) -> str:
    return "run" if change.role is None else task_label(change.step or "", change.role, change.item)


def _changed_value(change: Change, value: Any) -> Text:
    if value is None:
        return text("-", "dim")
    if change.field == "status":
        return coloured(value)
    return text(short_json(value) if change.field == "result" else value)


def _render_explanation(explanation: Explanation) -> RenderableType:
    headline, *causes = explanation.causes
    rows = [(timestamp(each.at, "microseconds"), each.text) for each in causes]
    parts: list[RenderableType] = [text(headline.text, "bold"), *map(text, explanation.waiting), Text()]
    parts.append(table(("at", "because"), rows, no_wrap=("at",)))
    if explanation.timeline:
        path = list(
            dict.fromkeys(task_label(each.step, each.role, each.item) for each in explanation.critical_path)
        )
        if len(path) > _MAX_PATH_SHOWN:
            path[_MAX_PATH_SHOWN // 2 : -_MAX_PATH_SHOWN // 2] = [f"({len(path) - _MAX_PATH_SHOWN:,} more)"]
        spent = ", ".join(
            f"{in_words(seconds)} {kind}" for kind, seconds in Counter(explanation.seconds).most_common()
        )
        parts += [
            Text(),
            _render_timeline(explanation),
            Text(),
            text(f"Critical path (*): {' -> '.join(path)}"),
            text(f"Along it: {spent}."),
        ]
    return Group(*parts)


def _render_timeline(explanation: Explanation) -> RenderableType:
    spans, started_at = explanation.timeline, explanation.causes[-1].at
    offsets = [max((each.start - started_at).total_seconds(), 0) for each in spans]
    total = max(offset + each.seconds for offset, each in zip(offsets, spans, strict=True)) or 1
    headers = ["", "step", "was", "from", "for", "worker", "then"]
    rows: list[list[object]] = [
        [
            "*" * each.critical,
            task_label(each.step, each.role, each.item),
            each.kind,
            f"+{in_words(offset)}",
            in_words(each.seconds),
            name_with_actor(each.worker or "", each.via),
            "so far" if each.outcome is None else each.outcome,
        ]
        for offset, each in zip(offsets, spans, strict=True)
    ]
    # The bars get whatever width the other columns leave.
    used = sum(max(len(str(cell)) for cell in column) + 2 for column in zip(headers, *rows, strict=True))
    if (cells := min(terminal.console().width - used, _MAX_BAR_CELLS)) >= _MIN_BAR_CELLS:
        headers.append("timeline")
        for row, offset, each in zip(rows, offsets, spans, strict=True):
            row.append(_render_bar(each, offset / total * cells, each.seconds / total * cells, cells))
    timeline = table(headers, rows, no_wrap=("was", "from", "for", "timeline"))
    unlisted = explanation.spans - len(rows)
    return Group(timeline, text(f"... and {unlisted:,} more stretches.")) if unlisted else timeline


def _render_bar(span: Span, start: float, length: float, cells: int) -> Text:
    indent, symbol = min(int(start), cells - 1), "#" if span.kind == "running" else "."
    return text(" " * indent + symbol * min(max(round(length), 1), cells - indent))
