"""Works on runs that were just started, and shows how they go."""

import sys
from collections import Counter
from collections.abc import Callable
from itertools import islice

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.text import Text

from orchestrator.app import operations
from orchestrator.app.background_worker import BackgroundWorker
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.cli import terminal
from orchestrator.cli.display import parts
from orchestrator.cli.terminal import text
from orchestrator.events.envelope import Event
from orchestrator.worker.settings import Settings, for_one_run, settings_from
from orchestrator.worker.shutdown import stopping_on_signals

_REFRESH_S = 0.05
# Older runs go first, so the ones that end next are among the oldest that are open.
_WINDOW = 1_000
_MAX_ITEMS_TOLD = 20


def one_run(app: Orchestrator, run_id: str, *, silent: bool) -> None:
    run, console, version = app.get(run_id), terminal.console(), 0

    def narrate() -> bool:
        nonlocal version
        for event in () if silent else run.events(after=version):
            version = event.version
            if line := _line(event):
                console.print(line, soft_wrap=True)
        return False

    _work(app, for_one_run(run_id), narrate)


def many_runs(app: Orchestrator, ids: list[str], *, silent: bool) -> None:
    waiting = dict.fromkeys(ids)
    outcomes: Counter[str] = Counter()
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    with Progress(
        *columns, console=terminal.console(sys.stderr), disable=silent, redirect_stdout=False
    ) as progress:
        bar = progress.add_task("", total=len(waiting))

        def advance() -> bool:
            while True:
                ended = operations.ended(app, list(islice(waiting, _WINDOW)))
                for run_id in ended:
                    del waiting[run_id]
                outcomes.update(ended.values())
                if len(ended) < _WINDOW // 2:
                    break
            tally = ", ".join(f"{count:,} {status}" for status, count in outcomes.most_common())
            progress.update(bar, completed=outcomes.total(), description=tally)
            return not waiting

        if not advance():
            _work(app, settings_from(until_idle=True), advance)


def _work(app: Orchestrator, settings: Settings, refresh: Callable[[], bool]) -> None:
    """Until the worker ends by itself, or `refresh` says that it has done enough."""
    worker = BackgroundWorker(app._runtime.host, settings)
    # Left by hand, so that a second Ctrl-C does not wait for the running steps.
    with stopping_on_signals(worker.stop):
        worker.__enter__()
        while not worker._ended_within(_REFRESH_S):
            if refresh():
                worker.stop()
        worker.__exit__()
        refresh()


def _line(event: Event) -> Text | None:
    """Of many items, only the first few and those that fail are told of."""
    data = event.data
    undo, detail = data.get("compensation"), ""
    if event.emitted or (
        (data.get("index") or 0) >= _MAX_ITEMS_TOLD and event.type in ("TaskClaimed", "TaskCompleted")
    ):
        return None
    match event.type:
        case "TaskClaimed" | "TaskCompleted" if data["role"] == "prepare":
            return None
        case "TaskClaimed":
            verb = "undoing" if undo else "fallback" if data["role"] == "fallback" else "running"
            detail = f"attempt {data['attempt']}" if data["attempt"] > 1 else ""
        case "TaskCompleted":
            verb = "undone" if undo else "done"
        case "TaskFailed":
            verb, detail = "failed", parts.failure(data["error"])
            if data["then"] == "retry":
                verb, detail = "retry", f"in {data['retry_in']:.1f} s, after {detail}"
        case "TaskDeferred":
            why = "as its event loop was blocked" if data.get("interrupted") else "as it asked"
            verb, detail = "retry", f"in {data['delay']:.1f} s, {why}"
        case "WaitStarted":
            awaited = data["topic"] or data["signal"] or data["name"]
            verb = "waiting"
            detail = "for its children" if data["children"] else f"for {data['kind']} {awaited}"
        case "ChildSpawned":
            verb, detail = "spawned", data["child"]
        case kind if kind in _VERBS:
            verb = _VERBS[kind]
        case _:
            return None
    step = data["step"] + ("" if data["index"] is None else f"[{data['index']}]")
    return text(" " * (10 - len(verb))) + parts.word(verb) + text(f"  {step}  {detail}".rstrip())


_VERBS = {
    "LeaseExpired": "expired",
    "LateResult": "late",
    "LateEnding": "late",
    "StepSkipped": "skipped",
    "TaskCancelled": "cancelled",
    "TaskEscalated": "escalated",
}
