"""This module holds the commands that run and list workers: `worker` and `workers`."""

from __future__ import annotations

import gc
import logging
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from rich.console import RenderableType
from typer import Option

from orchestrator.cli import flags, terminal
from orchestrator.cli.app_loader import load_app, open_database
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.cli.formatting import coloured, table
from orchestrator.cli.terminal import show, text
from orchestrator.durations import in_words
from orchestrator.limits import MAX_PROCESSES, check_int, check_name
from orchestrator.text import name_with_actor

if TYPE_CHECKING:
    from orchestrator import WorkerStatus
    from orchestrator.worker.settings import WorkerSettings

# A child process gets its database from this environment variable. A flag would not do, because a URL may
# hold a password, and any user can list a process's arguments.
_CHILD_DB = "_ORCHESTRATOR_CHILD_DB"

commands = CommandSet(Panel.WORK)


@commands.add(
    "orchestrator worker checkout.py", "orchestrator worker checkout.py --processes 4 --queue default"
)
def worker(
    target: flags.App,
    queues: Annotated[
        list[str] | None,
        Option(
            "--queue", metavar="NAME", help="Take tasks from this queue. Repeatable. Default: all queues."
        ),
    ] = None,
    concurrency: Annotated[
        int | None, Option(metavar="N", help="How many tasks each process executes at once. Default: 32.")
    ] = None,
    process_count: Annotated[
        int | None,
        Option("--processes", metavar="N", help="Run this many worker processes, and replace any that dies."),
    ] = None,
    lease: Annotated[
        str | None,
        Option(
            metavar="DURATION",
            help="How long this worker's tasks stay claimed if it stops responding. "
            "Default: ORCHESTRATOR_LEASE, then 15s.",
        ),
    ] = None,
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="The worker's name. Default: the host name and process id."),
    ] = None,
    tags: Annotated[
        list[str] | None,
        Option(
            "--tag",
            metavar="TAG",
            help="A capability of this worker that steps can require, such as gpu. Repeatable. "
            "Default: ORCHESTRATOR_TAGS.",
        ),
    ] = None,
    until_idle: Annotated[
        bool, Option("--until-idle", help="Exit when there is nothing left for this worker to execute.")
    ] = False,
    policies: flags.Policies = None,
    is_child: Annotated[bool, Option("--as-child", hidden=True)] = False,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> int:
    """Run a worker, which takes tasks from queues and executes them.

    On SIGTERM or Ctrl-C, the worker lets its running tasks finish and then exits.
    """
    from orchestrator.app import worker_processes

    settings = worker_processes.worker_settings(
        until_idle=until_idle,
        concurrency=concurrency,
        queues=queues or None,
        lease=flags.duration(lease, "--lease"),
        name=name,
        tags=tags or None,
    )
    if is_child:
        return _run_in_this_process(
            target, os.environ.pop(_CHILD_DB, None), policies, settings, is_child=True
        )
    if process_count is not None:
        check_int(process_count, "--processes", 1, MAX_PROCESSES)
        check_name(f"{settings.name}-{process_count}", "A child worker's name")
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        if process_count is None:
            code = _run_in_this_process(target, db, policies, settings)
        else:
            code = _run_in_children(target, db, policies, settings, process_count)
    if as_json:
        terminal.print_json({"name": settings.name, "state": "stopped"})
    return code


@commands.add("orchestrator workers")
def workers(db: flags.Db = None, as_json: flags.Json = False) -> None:
    """List the workers, with the state and the load of each."""
    with open_database(db) as app:
        show(app.workers(), render_workers, as_json)


def render_workers(statuses: Sequence[WorkerStatus]) -> RenderableType:
    """Formats workers as a table with one row for each."""
    if not statuses:
        return text("No workers. Start one with: orchestrator worker APP")
    rows = [
        (
            name_with_actor(each.name, each.via),
            coloured(each.state),
            f"{each.running}/{each.concurrency}",
            each.backlog,
            each.steals,
            ", ".join(each.tags),
            ", ".join(each.queues or ["(all)"]),
            in_words(max((datetime.now(UTC) - each.seen_at).total_seconds(), 0)),
        )
        for each in statuses
    ]
    load = "state", "running", "backlog", "steals"
    return table(("worker", *load, "tags", "queues", "silent"), rows, no_wrap=(*load, "silent"))


def _run_in_this_process(
    target: str, db: str | None, policies: str | None, settings: WorkerSettings, *, is_child: bool = False
) -> int:
    from orchestrator.app import internal_api, worker_processes

    # Importing the application may change the working directory.
    directory = Path.cwd()
    app = load_app(target, db, policies)
    # Each full collection would otherwise walk all that the application has imported, and stall every step.
    gc.freeze()
    terminal.show_logs(logging.INFO)
    if policies and not is_child and internal_api.has_policies_for_starts(app):
        terminal.print_note(
            "A run's breakers and run_timeout are fixed when it starts, so give this file to whatever "
            "starts runs too. Its other settings apply to every step that this worker runs."
        )
    return worker_processes.run_worker(app, settings, directory, is_child=is_child)


def _run_in_children(
    target: str, db: str | None, policies: str | None, settings: WorkerSettings, count: int
) -> int:
    """Runs `count` child processes that each execute `orchestrator worker --as-child`."""
    from orchestrator.app import internal_api, worker_processes

    # A broken application or database fails here once, instead of in every child.
    with load_app(target, db, policies) as app:
        internal_api.migrate(app)
    terminal.show_logs(logging.INFO)
    # A SQLite database is passed by its path, because a temporary one has no other name.
    child_db = internal_api.sqlite_path(app) or db
    command = [sys.executable, "-P", "-m", "orchestrator", "worker", "--as-child"]
    command += [f"--concurrency={settings.concurrency}", f"--lease={settings.lease_s:f}"]
    command += [f"--queue={queue}" for queue in settings.queues or ()]
    command += [f"--tag={tag}" for tag in settings.tags]
    command += ["--until-idle"] if settings.until == "idle" else []
    command += [f"--policies={policies}"] if policies else []
    return worker_processes.supervise_workers(
        app,
        settings,
        count,
        lambda name: [*command, f"--name={name}", "--", target],
        {_CHILD_DB: child_db} if child_db else {},
    )
