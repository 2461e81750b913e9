"""How statuses and events look on a terminal."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from orchestrator.cli.display.parts import facts, failure, table, table_or, time, value, word
from orchestrator.cli.terminal import text
from orchestrator.events.envelope import Event
from orchestrator.queries.registers import BreakerStatus, ScheduleStatus
from orchestrator.queries.run_status import RunStatus, StepStatus
from orchestrator.store.database import Finding
from orchestrator.text import counted, signed


def run(status: RunStatus) -> RenderableType:
    known = [
        ("run", status.id),
        ("parent", status.parent),
        ("saga", f"{status.saga} (version {status.saga_version})"),
        ("status", word(status.status) + text(f" at version {status.version}")),
        ("input", value(status.input)),
        ("labels", ", ".join(f"{name}={label}" for name, label in status.labels.items())),
        ("started", time(status.created_at)),
        ("ended", status.ended_at and time(status.ended_at)),
        ("waiting for", status.waiting_for),
        ("unconsumed signals", ", ".join(f"{name} ({n:,})" for name, n in status.unconsumed_signals.items())),
        ("error", cause(status)),
    ]
    steps = [
        (
            name,
            word(step.status)
            + text(_extent(step))
            + text(" (a late result differs)" if step.disputed else "", "red"),
            step.attempts or "",
            step.owner and signed(step.owner, step.via),
            str(step.error) if step.error else "" if step.result is None else value(step.result),
        )
        for name, step in status.steps.items()
    ]
    return Group(
        facts(known),
        Text(),
        table(("step", "status", "attempts", "owner", "result or error"), steps),
    )


def outcome(status: RunStatus) -> Text:
    why = _why_not_completed(status)
    if status.status == "completed":
        result = next(reversed(status.steps.values())).result
        why = None if result is None else f"result {value(result)}"
    return text(f"Run {status.id} is ") + word(status.status) + text(f" ({why})" if why else "")


def runs(statuses: Sequence[RunStatus]) -> RenderableType:
    rows = [
        (each.id, each.saga, word(each.status), time(each.created_at), _why_not_completed(each))
        for each in statuses
    ]
    return table_or("No runs.", ("run", "saga", "status", "started", "cause"), rows)


def not_completed(statuses: Sequence[RunStatus]) -> RenderableType:
    rows = [(each.id, word(each.status), _why_not_completed(each)) for each in statuses]
    return table(("run", "status", "cause"), rows)


def counts(by_status: Counter[str]) -> Text:
    total = by_status.total()
    parts = [text(f"{count:,} ") + word(status) for status, count in by_status.most_common()]
    return text(counted(total, "run") + (": " if parts else "")) + text(", ").join(parts)


def schedules(statuses: Sequence[ScheduleStatus]) -> RenderableType:
    rows = [
        (each.name, each.saga, each.cron, each.timezone, time(each.next_at), each.last_run)
        for each in statuses
    ]
    return table_or("No schedules.", ("schedule", "saga", "cron", "zone", "next", "last run"), rows)


def breakers(statuses: Sequence[BreakerStatus]) -> RenderableType:
    rows = [
        (each.name, word(each.state), each.failures or "", each.probe_at and time(each.probe_at))
        for each in statuses
    ]
    return table_or("No breaker has counted a failure.", ("breaker", "state", "failures", "probe from"), rows)


def findings(found: Sequence[Finding]) -> RenderableType:
    return table(
        ("check", "status", "detail"), [(each.check, word(each.status), each.detail) for each in found]
    )


def event(each: Event) -> Text:
    head = f"{each.position:>6}  {time(each.at, 'microseconds')}  {each.stream} v{each.version}  "
    data = dict(each.data)
    if not each.emitted:
        data["error"] = data.get("error") and failure(data["error"])
        data["role"] = data.get("role") not in ("do", "undo") and data.get("role")
    # What is unset says nothing to a reader, but a value of the user's does.
    shown = [
        f"{key}={value(held)}"
        for key, held in data.items()
        if held
        or each.emitted
        or key in ("input", "result", "value", "payload", "choice", "cost")
        or (key, held) == ("index", 0)
    ]
    return text(head, "dim") + text(each.type, "bold") + text(f"  {' '.join(shown)}  by {each.actor}")


def cause(status: RunStatus) -> str:
    error = status.error
    if error is None:
        return ""
    return f"{error.step}: {error}" if error.step else str(error)


def _why_not_completed(status: RunStatus) -> str | None:
    return cause(status) or (status.waiting_for and f"waiting for {status.waiting_for}")


def _extent(step: StepStatus) -> str:
    if step.items is not None:
        return f" ({', '.join(f'{count:,} {status}' for status, count in step.items.items()) or 'no items'})"
    return (
        f" ({' of '.join(f'{each:g}' for each in step.progress if each is not None)})"
        if step.progress
        else ""
    )
