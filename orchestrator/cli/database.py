"""This module holds the commands that check and maintain the database.

They are `doctor`, `migrate`, `verify`, `rebuild`, `compact`, `export` and `import`.
"""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, Annotated

from rich.console import Group, RenderableType
from rich.text import Text
from typer import Argument, Option

from orchestrator import durations
from orchestrator.cli import flags, terminal
from orchestrator.cli.app_loader import load_app, open_database
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.cli.formatting import coloured, table
from orchestrator.cli.terminal import show, text
from orchestrator.errors import StoreError
from orchestrator.text import counted

if TYPE_CHECKING:
    from orchestrator import Compaction, Export, Import, Rebuild, Verification

NoFiles = Annotated[
    bool, Option("--no-files", help="Leave out the files that hold compacted events and large results.")
]

commands = CommandSet(Panel.DATABASE)


@commands.add("orchestrator doctor checkout.py")
def doctor(
    target: Annotated[
        str | None, Argument(metavar="[APP]", help="Your application, to check its broker and its code too.")
    ] = None,
    policies: flags.Policies = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> int:
    """Check that the database, queues and workers are healthy.

    With APP, the command also names the unfinished runs that APP's code could not finish, so run it before a
    deploy. It replays each open workflow against that code, with no effects, and names the line that differs.
    """
    from orchestrator.app import internal_api
    from orchestrator.app.doctor import examine

    with load_app(target, db, policies) as app:
        internal_api.limit_access(app, "inspect")
        findings = examine(app, with_code=target is not None)
    healthy = all(each.status != "fault" for each in findings)
    rows = [(each.check, coloured(each.status), each.detail) for each in findings]
    show({"ok": healthy, "checks": findings}, lambda _: table(("check", "status", "detail"), rows), as_json)
    return 0 if healthy else 1


@commands.add("orchestrator migrate --db shop.db")
def migrate(db: flags.Db = None, as_json: flags.Json = False) -> None:
    """Create the tables, or upgrade them for this release."""
    from orchestrator import Orchestrator
    from orchestrator.app import internal_api

    with Orchestrator(db) as app:
        revision, name = internal_api.migrate(app), internal_api.database_name(app)
    show({"database": name, "schema": revision}, lambda _: text(f"{name} is at schema {revision}."), as_json)


@commands.add("orchestrator verify")
def verify(
    digest: Annotated[
        str | None,
        Option(
            "--digest",
            metavar="DIGEST",
            help="A digest from an earlier verify. The log must still have every event that it had then.",
        ),
    ] = None,
    no_files: NoFiles = False,
    archive: flags.Archive = None,
    artifacts: flags.Artifacts = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> int:
    """Check that the event log is not damaged or altered.

    The command checks the hashes of all events, the tables that are derived from the events, and the files of
    archived events and large results. It then prints a digest (a hash of the whole log), which you can keep
    for a later check.
    """
    with open_database(db, archive, artifacts) as app:
        result = app.verify(digest, files=not no_files)
    show(
        result,
        lambda _: _render_verification(result, had_digest=digest is not None, with_files=not no_files),
        as_json,
    )
    if result.digest and not as_json:
        # The Rich console would wrap this long line.
        print(result.digest)
    return 0 if result.ok else 1


@commands.add("orchestrator rebuild")
def rebuild(db: flags.Db = None, as_json: flags.Json = False) -> int:
    """Recompute the tables that are derived from the event log.

    Workers can keep running during a rebuild.
    """
    with open_database(db) as app:
        result = app.rebuild()
    show(result, _render_rebuild, as_json)
    return 1 if result.fault_count else 0


@commands.add("orchestrator compact --older-than 30d --archive old-events")
def compact(
    older_than: Annotated[
        str, Option(metavar="DURATION", help="Compact the runs that ended at least this long ago.")
    ] = "7d",
    failures_older_than: Annotated[
        str | None, Option(metavar="DURATION", help="A different age for the runs that did not complete.")
    ] = None,
    every: Annotated[
        str | None,
        Option(metavar="DURATION", help="Compact again after each pause of this length, until Ctrl-C."),
    ] = None,
    archive: flags.Archive = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Move the events of old runs to an archive, to save space.

    The database keeps a snapshot of each run's final state.
    """
    from orchestrator.app import internal_api, worker_processes

    age_s = durations.parse(older_than, "--older-than")
    failure_age_s = flags.duration(failures_older_than, "--failures-older-than")
    if (pause_s := flags.duration(every, "--every")) is not None:
        pause_s = min(durations.seconds(pause_s, "--every", zero=False), threading.TIMEOUT_MAX)
    with open_database(db, archive) as app, worker_processes.stop_event() as stop:
        if pause_s is None:
            show(internal_api.compact(app, age_s, failure_age_s, stop), _render_compaction, as_json)
            return
        while not stop.is_set():
            try:
                result = internal_api.compact(app, age_s, failure_age_s, stop)
                show(result, _render_compaction, as_json, one_line=True)
            except StoreError as error:
                terminal.print_error(f"{error} It will be tried again.")
            stop.wait(pause_s)


@commands.add("orchestrator export backup.jsonl.gz")
def export(
    file: Annotated[
        str,
        Argument(
            metavar="FILE", help="The file to write, or - for standard output. A .gz file is compressed."
        ),
    ],
    run: Annotated[
        str | None, Option("--run", metavar="RUN", help="Export only this run and the runs related to it.")
    ] = None,
    no_files: NoFiles = False,
    archive: flags.Archive = None,
    artifacts: flags.Artifacts = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> int:
    """Write the event log to a JSON Lines file, as a backup.

    The file includes the archived events and the large results, unless you pass --no-files.
    """
    with open_database(db, archive, artifacts) as app:
        result = app.export(sys.stdout.buffer if file == "-" else file, run=run, files=not no_files)
    if file not in ("-", "/dev/stdout"):
        show(result, lambda _: _render_export(result, file), as_json)
    if result.damage:
        terminal.print_error(f"The log is damaged, so this export will not import. {result.damage}")
    return 1 if result.damage else 0


@commands.add("orchestrator import backup.jsonl.gz --db restored.db", name="import")
def import_(
    file: Annotated[str, Argument(metavar="FILE", help="The exported file, or - for standard input.")],
    archive: flags.Archive = None,
    artifacts: flags.Artifacts = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Load an exported file into a database.

    Either the whole file is imported, or none of it is.
    """
    from orchestrator import Orchestrator
    from orchestrator.app import internal_api

    with Orchestrator(db, archive=archive, artifacts=artifacts) as app:
        result = app.import_(sys.stdin.buffer if file == "-" else file)
        show(result, lambda _: _render_import(result, internal_api.database_name(app)), as_json)


def _render_verification(result: Verification, *, had_digest: bool, with_files: bool) -> RenderableType:
    if not result.ok:
        headline = text(f"The database failed verification: {counted(result.fault_count, 'fault')}.")
        return Group(headline, *_fault_lines(result))
    checked = f"{counted(result.events, 'event')} in {counted(result.streams, 'stream')}"
    checked += f" and {counted(result.files, 'file')}" if result.files else ""
    lines = [coloured("ok") + text(f": {checked}. All are intact, and the projections match the log.")]
    if result.folders:
        lines.append(text(f"The files were read from {' and '.join(result.folders)}."))
    if not with_files:
        lines.append(text("The archive and the artifacts were not checked."))
    if had_digest:
        lines.append(text("The log still has all that the given digest saw."))
    return Group(*lines, text("Keep this digest elsewhere, and give it to a later verify as --digest:"))


def _render_rebuild(result: Rebuild) -> RenderableType:
    summary = f"Replayed {counted(result.events, 'event')} in {counted(result.streams, 'stream')}. "
    if result.repaired:
        summary += f"Made the rows of {counted(result.repaired, 'stream')} again."
    else:
        summary += "No stream's rows were wrong."
    if result.removed:
        summary += f" Removed the rows of {counted(result.removed, 'stream')} that the log does not have."
    if result.fault_count:
        summary += f" Left {counted(result.fault_count, 'damaged stream')} alone:"
    return Group(text(summary), *(text(f"changed: {each}") for each in result.changes), *_fault_lines(result))


def _fault_lines(result: Verification | Rebuild) -> list[Text]:
    lines = [coloured("fault") + text(f": {each.detail}") for each in result.faults]
    if (unlisted := result.fault_count - len(result.faults)) > 0:
        lines.append(text(f"... and {unlisted:,} more."))
    return lines


def _render_compaction(result: Compaction) -> RenderableType:
    spared = [text(f"Spared {counted(count, 'run')}: {reason}.") for reason, count in result.spared.items()]
    if result.runs:
        summary = (
            f"Compacted {counted(result.runs, 'run')}: {counted(result.events, 'event')} "
            f"went to {counted(result.files, 'file')} in {result.archive}."
        )
    elif spared:
        summary = "No run was compacted."
    else:
        summary = "No run to compact ended that long ago. See --older-than."
    return Group(text(summary), *spared)


def _render_export(result: Export, file: str) -> Text:
    files = (
        f", and {counted(result.files, 'file')} of archived events or large results," if result.files else ""
    )
    return text(f"Wrote {counted(result.events, 'event')}{files} to {file}.")


def _render_import(result: Import, database: str) -> Text:
    if result.present and not result.events:
        return text(f"Nothing was new: {database} has all of its {counted(result.present, 'event')}.")
    summary = (
        f"Imported {counted(result.events, 'event')} and {counted(result.files, 'file')} into {database}."
    )
    if result.folders:
        summary += f" Every worker must reach the files, in {' and '.join(result.folders)}."
    if result.present:
        summary += f" The database already had {result.present:,} of the file's events."
    if result.views:
        summary += f" These views will read the log here from its start: {', '.join(result.views)}."
    return text(summary)
