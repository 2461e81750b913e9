"""The `worker` command, alone or as the parent of several."""

import logging
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass

from orchestrator import durations
from orchestrator.app import admin
from orchestrator.cli import terminal
from orchestrator.cli.loading import load_app
from orchestrator.limits import MAX_PROCESSES, check_int, check_name
from orchestrator.workers.processes import Children, stop_with_parent
from orchestrator.workers.settings import DEFAULT_CONCURRENCY, DEFAULT_LEASE_S, Settings, settings_from
from orchestrator.workers.signals import stopping_on_signals
from orchestrator.workers.worker import Worker

logger = logging.getLogger("orchestrator")

# Not 0, which a step that ends its process could give as well.
_CHILD_IS_IDLE = 100


@dataclass(frozen=True)
class Flags:
    app: str
    db: str | None
    queues: list[str] | None
    concurrency: int | None
    lease: str | None
    name: str | None
    until_idle: bool

    def settings(self) -> Settings:
        return settings_from(
            until_idle=self.until_idle,
            concurrency=DEFAULT_CONCURRENCY if self.concurrency is None else self.concurrency,
            queues=self.queues or None,
            lease=DEFAULT_LEASE_S if self.lease is None else durations.parse(self.lease, "--lease"),
            name=self.name,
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
    _serve(flags, flags.settings(), is_child=True)
    return _CHILD_IS_IDLE if flags.until_idle else 0


def _serve(flags: Flags, settings: Settings, *, is_child: bool = False) -> int:
    with load_app(flags.app, flags.db) as app:
        terminal.show_logs(logging.INFO)
        worker = Worker(app._runtime.host, settings)
        if is_child:
            stop_with_parent(worker.stop)

        def join() -> None:
            admin.migrate(app)
            logger.info("Worker %r is working on %s.", settings.name, admin.path_of(app))

        with stopping_on_signals(worker.stop):
            worker.run(join)
    return 0


def _keep_children(flags: Flags, settings: Settings, count: int) -> int:
    # What would fail in every child fails here, once.
    with load_app(flags.app, flags.db) as app:
        admin.migrate(app)
    terminal.show_logs(logging.INFO)
    command = [
        sys.executable,
        "-P",
        "-m",
        "orchestrator",
        "worker",
        "--as-child",
        f"--db={admin.path_of(app)}",
    ]
    command += [f"--concurrency={settings.concurrency}", f"--lease={settings.lease_s:f}"]
    command += [f"--queue={queue}" for queue in settings.queues or ()]
    command += ["--until-idle"] if flags.until_idle else []
    children = Children(
        lambda number: [*command, f"--name={settings.name}-{number}", "--", flags.app],
        count,
        final={_CHILD_IS_IDLE: 0, 4: 4} if flags.until_idle else {},
    )
    with stopping_on_signals(children.stop):
        return children.run()
