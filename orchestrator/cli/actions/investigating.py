"""The work of the commands that look into one run's past."""

import sys

from orchestrator import parsing
from orchestrator.app import operations
from orchestrator.cli import terminal
from orchestrator.cli.display import forensic_views as look
from orchestrator.cli.display import run_views
from orchestrator.cli.terminal import print_json, safe_lines, show
from orchestrator.errors import InvalidInput
from orchestrator.events import artifacts as events_artifacts


def replay(
    db: str | None, archive: str | None, run: str, start: str | None, at: str | None, as_json: bool
) -> None:
    first, last = parsing.point(start, "--from"), parsing.point(at, "--at")
    with operations.existing(db, archive) as app:
        if first is None:
            show(app.get(run).replay(last), run_views.run, as_json)
        else:
            show(app.get(run).diff(first, last), look.difference, as_json)


def step_through(
    db: str | None, archive: str | None, run: str, start: str | None, at: str | None, as_json: bool
) -> None:
    """On a terminal it waits for Enter after each event."""
    first, last = parsing.point(start, "--from"), parsing.point(at, "--at")
    console, pauses = terminal.console(), sys.stdin.isatty() and sys.stdout.isatty()
    with operations.existing(db, archive) as app:
        for number, frame in enumerate(app.get(run)._frames(first, last)):
            if as_json:
                print_json(frame, one_line=True)
                continue
            if number and pauses:
                console.print(terminal.text("Enter: next, c: all the rest, q: quit ", "dim"), end="")
                answer = (sys.stdin.readline() or "q").strip().lower()
                if answer == "q":
                    return
                pauses = answer != "c"
            console.print(look.frame(frame), soft_wrap=True)


def explain(db: str | None, archive: str | None, run: str, mermaid: bool, as_json: bool) -> None:
    with operations.existing(db, archive) as app:
        if mermaid:
            _print_text(app.get(run).mermaid(), as_json)
        else:
            show(app.get(run).explain(), look.explanation, as_json)


def brief(db: str | None, run: str, max_chars: int, as_json: bool) -> None:
    with operations.existing(db) as app:
        _print_text(app.get(run).brief(max_chars), as_json)


def artifact(db: str | None, artifacts: str | None, name: str) -> None:
    if not events_artifacts.is_hash(name):
        raise InvalidInput(f"{name!r} is not an artifact's hash, which has 64 hexadecimal digits.")
    with operations.existing(db, None, artifacts) as app:
        print_json(app.artifact(events_artifacts.reference(name, 0)), one_line=True)


def _print_text(text: str, as_json: bool) -> None:
    if as_json:
        print_json(text)
    else:
        print(safe_lines(text))
