"""The `worker` command, alone or as the parent of several."""

import logging
import os
import sys
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from orchestrator import durations
from orchestrator.app import operations
from orchestrator.cli import terminal
from orchestrator.cli.load_app import load_app
from orchestrator.limits import MAX_PROCESSES, check_int, check_name
from orchestrator.store.sqlite.database import SqliteDatabase
from orchestrator.worker.hung_steps import start_anew
from orchestrator.worker.settings import DEFAULT_CONCURRENCY, Settings, settings_from
from orchestrator.worker.shutdown import bounded_stop, exit_at_once, stopping_on_signals
from orchestrator.worker.supervisor import Supervisor, free_tasks, stop_with_parent
from orchestrator.worker.worker import Worker

# Not 0, which a step that ends its process could give as well.
_CHILD_IS_IDLE = 100
_CHILD_IS_WORN_OUT = 101
_STORE_FAILED = 4
# Not a flag, since a URL may hold a password, and anyone can list a process's arguments.
_CHILD_DB = "_ORCHESTRATOR_CHILD_DB"


@dataclass(frozen=True)
class Flags:
    app: str
    db: str | None
    queues: list[str] | None
    concurrency: int | None
    lease: str | None
    name: str | None
    tags: list[str] | None
    until_idle: bool
    policies: str | None

    def settings(self) -> Settings:
        return settings_from(
            until_idle=self.until_idle,
            concurrency=DEFAULT_CONCURRENCY if self.concurrency is None else self.concurrency,
            queues=self.queues or None,
            lease=None if self.lease is None else durations.parse(self.lease, "--lease"),
            name=self.name,
            tags=self.tags or None,
        )


def work(flags: Flags, processes: int | None, as_json: bool) -> int:
    settings = flags.settings()
    if processes is not None:
        check_int(processes, "--processes", 1, MAX_PROCESSES)
        check_name(f"{settings.name}-{processes}", "A child worker's name")
    with redirect_stdout(sys.stderr if as_json else sys.stdout):
        code = _serve(flags, settings) if processes is None else _keep_children(flags, settings, processes)
    if as_json:
        terminal.print_json({"name": settings.name, "state": "stopped"})
    return code


def child(flags: Flags) -> int:
    _serve(replace(flags, db=os.environ.pop(_CHILD_DB, None)), flags.settings(), is_child=True)
    return _CHILD_IS_IDLE if flags.until_idle else 0


def _serve(flags: Flags, settings: Settings, *, is_child: bool = False) -> int:
    anew = partial(exit_at_once, _CHILD_IS_WORN_OUT) if is_child else partial(start_anew, Path.cwd())
    # The stop is bounded until the application has closed its connections too.
    with ExitStack() as outer, load_app(flags.app, flags.db, flags.policies) as app:
        terminal.show_logs(logging.INFO)
        if flags.policies and not is_child and app._runtime.registry.has_policies_for_starts:
            terminal.complain(
                "A run's breakers and run_timeout are fixed when it starts, so give this file to whatever "
                "starts runs too. Its other settings apply to every step that this worker runs.",
                "note",
            )
        worker = Worker(app._runtime.host, settings, replace=anew)
        if is_child:
            stop_with_parent(worker.stop)
        outer.enter_context(bounded_stop(worker.stop, worker.why_stuck, _STORE_FAILED))
        with stopping_on_signals(worker.stop):
            worker.run(worker.join_aloud)
    return 0


def _keep_children(flags: Flags, settings: Settings, count: int) -> int:
    # What would fail in every child fails here, once.
    with load_app(flags.app, flags.db, flags.policies) as app:
        operations.migrate(app)
    terminal.show_logs(logging.INFO)
    database = app._runtime.database
    # A file goes by its path, since a throwaway one has no other name.
    db = database.name if isinstance(database, SqliteDatabase) else flags.db
    command = [sys.executable, "-P", "-m", "orchestrator", "worker", "--as-child"]
    command += [f"--concurrency={settings.concurrency}", f"--lease={settings.lease_s:f}"]
    command += [f"--queue={queue}" for queue in settings.queues or ()]
    command += [f"--tag={tag}" for tag in settings.tags]
    command += ["--until-idle"] if flags.until_idle else []
    command += [f"--policies={flags.policies}"] if flags.policies else []
    children = Supervisor(
        lambda number: [*command, f"--name={settings.name}-{number}", "--", flags.app],
        count,
        environment={_CHILD_DB: db} if db else {},
        final={_CHILD_IS_IDLE: 0, _STORE_FAILED: _STORE_FAILED} if flags.until_idle else {},
        ended=lambda number, pid: free_tasks(database, f"{settings.name}-{number}", pid, settings.name),
    )
    with stopping_on_signals(children.stop):
        return children.run()
