"""The work of the commands that look after the record: verify, rebuild, compact, export and import."""

import sys
import threading
from typing import NamedTuple

from orchestrator import durations
from orchestrator.app import operations
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.cli import terminal
from orchestrator.cli.display import keeping_views as look
from orchestrator.cli.terminal import show
from orchestrator.errors import StoreError
from orchestrator.worker.shutdown import stopping_on_signals


class Where(NamedTuple):
    db: str | None
    archive: str | None = None
    artifacts: str | None = None


def verify(where: Where, digest: str | None, files: bool, as_json: bool) -> int:
    with operations.existing(*where) as app:
        found = app.verify(digest, files=files)
    show(found, lambda _: look.verification(found, compared=digest is not None, with_files=files), as_json)
    if found.digest and not as_json:
        # Not through the console, which would fold it.
        print(found.digest)
    return 0 if found.ok else 1


def rebuild(where: Where, as_json: bool) -> int:
    with operations.existing(*where) as app:
        done = app.rebuild()
    show(done, look.rebuild, as_json)
    return 1 if done.fault_count else 0


def compact(where: Where, age: str, failure_age: str | None, every: str | None, as_json: bool) -> None:
    age_s = durations.parse(age, "--older-than")
    failure_age_s = None if failure_age is None else durations.parse(failure_age, "--failures-older-than")
    every_s = (
        None if every is None else durations.seconds(durations.parse(every, "--every"), "--every", zero=False)
    )
    stop = threading.Event()
    # The handler runs in this thread, which may be holding the event's lock.
    with (
        operations.existing(*where) as app,
        stopping_on_signals(lambda: threading.Thread(target=stop.set).start()),
    ):
        if every_s is None:
            show(app._runtime.compact(age_s, failure_age_s, stop), look.compaction, as_json)
        while every_s is not None and not stop.is_set():
            try:
                show(
                    app._runtime.compact(age_s, failure_age_s, stop), look.compaction, as_json, one_line=True
                )
            except StoreError as error:
                terminal.complain(f"{error} It will be tried again.")
            stop.wait(min(every_s, threading.TIMEOUT_MAX))


def export(where: Where, file: str, run: str | None, files: bool, as_json: bool) -> int:
    with operations.existing(*where) as app:
        done = app.export(sys.stdout.buffer if file == "-" else file, run=run, files=files)
    if file not in ("-", "/dev/stdout"):
        show(done, lambda _: look.export(done, file), as_json)
    if done.damage:
        terminal.complain(f"The log is damaged, so this export will not import. {done.damage}")
    return 1 if done.damage else 0


def import_(where: Where, file: str, as_json: bool) -> None:
    with Orchestrator(where.db, archive=where.archive, artifacts=where.artifacts) as app:
        done = app.import_(sys.stdin.buffer if file == "-" else file)
        show(done, lambda _: look.import_(done, operations.name_of(app)), as_json)
