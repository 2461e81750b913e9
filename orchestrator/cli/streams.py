"""This module holds `stream` and `stream-link`, the commands for a run's output streams."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from orchestrator.cli import flags, terminal
from orchestrator.cli.app_loader import open_database
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.cli.formatting import short_json
from orchestrator.cli.runs import why_not_completed
from orchestrator.errors import InvalidInput, WaitTimeout
from orchestrator.read_timeouts import Timeout
from orchestrator.text import counted, printable

if TYPE_CHECKING:
    from orchestrator.app.stream_updates import StreamUpdate, UpdateReader

_INTERRUPTED = 130

StreamName = Annotated[str, Argument(metavar="[NAME]", help="The stream's name.")]

commands = CommandSet(Panel.CONTROL)


@commands.add("orchestrator stream ticket-7", "orchestrator stream ticket-7 notes --json --after 12-9-3")
def stream(
    run: flags.RunId,
    name: StreamName = "output",
    after: Annotated[
        str | None, Option(metavar="CURSOR", help="Continue after this cursor, which --json prints.")
    ] = None,
    live: Annotated[
        bool, Option("--live", help="Print text as it comes even in a pipe or a file, as on a terminal.")
    ] = False,
    timeout: flags.Timeout = None,
    db: flags.Db = None,
    as_json: Annotated[
        bool, Option("--json", help="Print each update as it comes, as one line of JSON.")
    ] = False,
) -> int:
    """Print what a run writes to an output stream, until the run ends.

    When an attempt fails, its chunks are retracted. A terminal shows text as it comes, with a line that marks
    each retraction. A pipe or a file gets the text when the run has ended, without the retracted chunks.
    If the run does not complete, the command says why and exits with 1.
    """
    from orchestrator.app.stream_updates import UpdateReader

    limit = Timeout(flags.duration(timeout, "--timeout"))
    printer = _TextPrinter(is_live=live or sys.stdout.isatty())
    with open_database(db) as app:
        reader = UpdateReader(app, run, name, after)
        if not (as_json or printer.is_live or app.get(run).status().ended_at):
            terminal.print_note(
                "The text is printed when the run ends. --live or --json prints it as it comes."
            )
        try:
            cursor, is_interrupted = _follow(reader, limit, _print_update if as_json else printer.add)
        finally:
            printer.finish()
        status = app.get(run).status()
    if cursor is not None:
        resume = f"To go on from here, pass --after {cursor}."
        if not is_interrupted:
            raise WaitTimeout(f"The stream of run {run!r} has not ended within {timeout}. {resume}")
        terminal.print_note(resume)
        return _INTERRUPTED
    if status.status != "completed":
        cause = why_not_completed(status)
        terminal.print_error(f"Run {run!r} is {status.status}{f' ({cause})' if cause else ''}.")
        return 1
    if not (as_json or after or printer.has_text):
        terminal.print_note(f"Run {run!r} has nothing in the stream {name!r}.")
    return 0


@commands.add(
    "orchestrator stream-link ticket-7 --expires 10m\n--server https://sagas.example.com", name="stream-link"
)
def stream_link(
    run: flags.RunId,
    name: StreamName = "output",
    expires: Annotated[
        str, Option(metavar="DURATION", help="How long the link works: a day at most.")
    ] = "5m",
    server: Annotated[
        str | None,
        Option(metavar="URL", help="The HTTP server's public URL. Default: print only the link's path."),
    ] = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Create a short-lived link to one output stream of a run.

    Whoever has the link can read that stream from the HTTP server without a token, and nothing else.
    """
    if server is not None and not server.lower().startswith(("http://", "https://")):
        raise InvalidInput(f"--server must be a URL such as https://sagas.example.com, not {server!r}.")
    lifetime_s = flags.duration(expires, "--expires") or 0
    with open_database(db) as app:
        path = app.get(run).stream_link(name, expires=lifetime_s)
    url = server and server.rstrip("/") + path
    if as_json:
        terminal.print_json({"path": path, "url": url, "expires_in": lifetime_s})
    else:
        terminal.print_ids([url or path])


def _follow(
    reader: UpdateReader, limit: Timeout, handle: Callable[[StreamUpdate], None]
) -> tuple[str | None, bool]:
    """Passes each update to `handle`, until the run ends, the time is over or the user presses Ctrl-C.

    Returns the cursor at which it has stopped, or None if the run has ended, and whether it was interrupted.
    """
    cursor = reader.cursor
    try:
        while not (update := reader.read(limit.left_s())).is_empty:
            handle(update)
            cursor = update.cursor
            if update.ended:
                return None, False
            if limit.left_s() == 0 and not reader.is_behind:
                break
    except KeyboardInterrupt:
        return cursor, True
    return cursor, False


def _print_update(update: StreamUpdate) -> None:
    terminal.print_json(update, one_line=True)


class _TextPrinter:
    """A text printer prints a stream's chunks: as they come if `is_live`, and otherwise when it finishes."""

    def __init__(self, *, is_live: bool) -> None:
        self.is_live = is_live
        self._chunks: list[Any] = []
        # This counts the retracted chunks from before `--after`, which an earlier command has printed.
        self._retracted_earlier = 0
        self._is_mid_line = False

    @property
    def has_text(self) -> bool:
        return bool(self._chunks)

    def add(self, update: StreamUpdate) -> None:
        """Drops the chunks that an update retracts, and adds its new ones."""
        kept = max(len(self._chunks) - update.retracted, 0)
        dropped, self._chunks[kept:] = self._chunks[kept:], []
        self._retracted_earlier += update.retracted - len(dropped)
        if self.is_live:
            if update.retracted:
                self._mark_retraction(update.retracted, dropped)
                self._print([self._unfinished_line()])
            self._print(update.chunks)
        self._chunks += update.chunks

    def finish(self) -> None:
        """Prints what has been held back, and ends the last line."""
        if not self.is_live:
            if self._retracted_earlier:
                self._mark_retraction(self._retracted_earlier, [])
            self._print(self._chunks)
        self._end_line()

    def _mark_retraction(self, count: int, dropped: list[Any]) -> None:
        is_text = all(isinstance(each, str) for each in dropped)
        shown = f": {short_json(''.join(dropped) if is_text else dropped)}" if len(dropped) == count else ""
        self._end_line()
        marker = terminal.text(f"[retracted the last {counted(count, 'chunk')}{shown}]", "yellow")
        terminal.console().print(marker, soft_wrap=True)

    def _unfinished_line(self) -> str:
        """Returns the text after the last line break, which the next chunk continues."""
        parts = []
        for chunk in reversed(self._chunks):
            if not isinstance(chunk, str):
                break
            parts.append(chunk.rpartition("\n")[2])
            if "\n" in chunk:
                break
        return "".join(reversed(parts))

    def _print(self, chunks: list[Any]) -> None:
        """Prints text as it is, but for its control codes, and any other value as a line of JSON."""
        for chunk in chunks:
            if isinstance(chunk, str):
                self._write("\t".join(map(terminal.safe_lines, chunk.replace("\r\n", "\n").split("\t"))))
            else:
                self._end_line()
                self._write(printable(json.dumps(chunk, ensure_ascii=False)) + "\n")
        sys.stdout.flush()

    def _end_line(self) -> None:
        if self._is_mid_line:
            self._write("\n")
            sys.stdout.flush()

    def _write(self, safe_text: str) -> None:
        if safe_text:
            sys.stdout.write(safe_text)
            self._is_mid_line = not safe_text.endswith("\n")
