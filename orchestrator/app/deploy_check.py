"""This module checks before a deploy that an application's code can continue open runs and schedules."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator.app.runtime import Runtime
from orchestrator.errors import InvalidInput
from orchestrator.events.decoding import decode
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import ItemsListed
from orchestrator.observability.error_text import PROCESS
from orchestrator.queries import non_run_streams, runs
from orchestrator.queries.run_search import RunFilter
from orchestrator.queries.run_status import RunStatus, StepStatus
from orchestrator.queries.saga_plans import Plans
from orchestrator.rules.graph import Graph
from orchestrator.rules.lanes import read_lane
from orchestrator.rules.state import OPEN_STATUSES
from orchestrator.saga.codec import Codec
from orchestrator.saga.compiler import Program
from orchestrator.store import log
from orchestrator.store.artifacts import Artifacts
from orchestrator.store.connection import Connection
from orchestrator.store.content_store import MissingFile
from orchestrator.store.database import Finding

_OPEN_RUNS = RunFilter(
    statuses=list(OPEN_STATUSES), saga=None, labels={}, since_us=None, until_us=None, after=None, limit=500
)
_MAX_NAMED = 10
_MAX_FINDINGS = 50


def open_runs(runtime: Runtime) -> list[Finding]:
    """Returns a finding for each reason why this application's code could not finish some unfinished runs.

    A completed child of an unfinished run is checked too, because that child may still be undone.
    """
    runs_by_problem: dict[str, dict[str, None]] = {}
    filters, count = [_OPEN_RUNS], 0
    while filters:
        run_filter = filters.pop()
        page = runtime.read(partial(_read_page, run_filter=run_filter))
        if len(page) == run_filter.limit:
            last, _, _ = page[-1]
            filters.append(replace(run_filter, after=last.id))
        for status, graph, has_children in page:
            count += status.ended_at is None
            if has_children:
                filters.append(replace(_OPEN_RUNS, statuses=["completed"], parent=status.id))
            if problem := next(_problems(runtime, status, graph), None):
                runs_by_problem.setdefault(problem, {})[status.id] = None
    for stream, lane in runtime.read(lambda connection, _: runs.open_hooks(connection)):
        code, run = read_lane(lane).code, stream.removeprefix(RUN_PREFIX)
        if code and not runtime.registry.has(code):
            runs_by_problem.setdefault(f"it lacks {code}.", {})[run] = None
    worst = sorted(
        ((problem, list(ids)) for problem, ids in runs_by_problem.items()), key=lambda each: -len(each[1])
    )
    found = [
        Finding("runs", "fault", _cannot_finish(ids, problem), ids) for problem, ids in worst[:_MAX_FINDINGS]
    ]
    if rest := [run for _, ids in worst[_MAX_FINDINGS:] for run in ids]:
        found.append(Finding("runs", "fault", _cannot_finish(rest, "for other reasons."), rest))
    return found or [Finding("runs", "ok", f"This code can finish every open run ({count:,}).")]


def schedules(runtime: Runtime) -> list[Finding]:
    """Returns a finding for each schedule whose saga is missing or rejects the schedule's stored input."""
    found = []
    for schedule in runtime.read(lambda connection, _: non_run_streams.schedules(connection)):
        program = runtime.registry.latest(schedule.saga)
        missing = f"it has no saga named {schedule.saga!r}."
        if (
            problem := missing
            if program is None
            else _decode_error(program.input.decode, schedule.input, "its input")
        ):
            found.append(
                Finding(
                    "schedules", "fault", f"This code could not fire schedule {schedule.name!r}: {problem}"
                )
            )
    return found


def _read_page(
    connection: Connection, plans: Plans, run_filter: RunFilter
) -> list[tuple[RunStatus, Graph, bool]]:
    """Returns a page of runs, each with its recorded graph of steps and whether it has child runs."""
    statuses = runs.search(connection, plans, run_filter)
    plans_of_runs = runs.plans_and_children(connection, [RUN_PREFIX + status.id for status in statuses])
    found = [(status, *plans_of_runs[RUN_PREFIX + status.id]) for status in statuses]
    return [(status, plans.graph(connection, plan), has_children) for status, plan, has_children in found]


def _problems(runtime: Runtime, status: RunStatus, graph: Graph) -> Iterator[str]:
    """Yields the reasons why this application's code could not finish one run."""
    needed = [
        action.code
        for node, role, action in graph.actions()
        if action.code and (role == "hook" or _may_run(role, status, status.steps[node.name]))
    ]
    program = runtime.registry.program(status.saga, status.saga_version)
    if program is None:
        if needed:
            yield f"it has no version {status.saga_version} of saga {status.saga!r}."
        return
    yield from (f"it lacks {code}." for code in needed if code not in program.functions)
    yield from _added_compensations(program.graph, graph, status)
    if needed:
        yield from filter(None, _decode_errors(program, status, runtime.config.storage.artifacts))
    if needed and any(step.items for step in status.steps.values()):
        for record in runtime.read(
            lambda connection, _: log.of_type(connection, RUN_PREFIX + status.id, "ItemsListed")
        ):
            page = decode(record)
            if isinstance(page, ItemsListed) and any(code.step == page.step for code in needed):
                what, decoder = f"a stored item of step {page.step!r}", partial(_decode_item, program, page)
                yield from filter(None, (_decode_error(decoder, item, what) for item in page.items))


def _added_compensations(code: Graph, recorded: Graph, run: RunStatus) -> Iterator[str]:
    """Yields a problem for each compensation that has been added to the code since the run started.

    A run keeps the saga definition that it started with. If it were undone, it would skip the new
    compensation and still be reported as compensated.
    """
    for name, node in recorded.nodes.items():
        step = run.steps[name]
        never_starts = run.status == "compensating" and not step.attempts and step.items is None
        if name not in code.nodes or step.status == "skipped" or never_starts:
            continue
        old, new = node.plan, code.nodes[name].plan
        if new.undo is not None and (old.undo is None or (new.undo_unfinished and not old.undo_unfinished)):
            if old.undo is not None and step.status in ("completed", "compensated"):
                continue
            which = "a compensation" if old.undo is None else "a compensation of unfinished attempts"
            yield (
                f"step {name!r} now has {which}, which runs that started without it would not run. "
                "Declare it in a new version of the saga, or let those runs end first."
            )


def _decode_item(program: Program, page: ItemsListed, stored: object, what: str) -> object:
    return program.item_codec(page.step, page.model).decode(stored, what)


def _may_run(role: str, run: RunStatus, step: StepStatus) -> bool:
    """Returns whether the run may still execute one of a step's functions.

    `role` says which function, such as `do` for the step itself or `undo` for its compensation.
    """
    if role == "undo":
        return step.status not in ("compensated", "skipped")
    if role == "prepare":
        return (
            step.items is None and not step.attempts and step.status not in ("skipped", "cancelled", "failed")
        )
    past = ("completed", "compensated", "skipped", "cancelled")
    return run.status != "compensating" and step.status not in past


def _decode_errors(program: Program, status: RunStatus, artifacts: Artifacts) -> Iterator[str | None]:
    """Tries to decode a run's stored input and results with the current code. Yields each error, or None."""
    yield _decode_error(program.input.decode, status._stored(), f"the stored input of saga {status.saga!r}")
    for name, step in status.steps.items():
        if name in program.results and step.result is not None and step.status != "compensated":
            for result in [step._stored()] if step.items is None else step._stored():
                if result is not None:
                    decoder = partial(_decode_result, program.results[name], artifacts)
                    yield _decode_error(decoder, result, f"the stored result of step {name!r}")


def _decode_result(codec: Codec, artifacts: Artifacts, stored: object, what: str) -> object:
    return codec.decode(artifacts.load(stored), what)


def _decode_error(decoder: Callable[[Any, str], object], stored: object, what: str) -> str | None:
    """Returns why a stored value cannot be decoded, or None if it can."""
    try:
        decoder(stored, what)
    except (InvalidInput, MissingFile) as error:
        return str(error)
    except Exception as error:
        return f"{what} could not be decoded: {type(error).__name__}: {PROCESS.message(error)}."
    return None


def _cannot_finish(ids: list[str], problem: str) -> str:
    more = f" and {len(ids) - _MAX_NAMED:,} more" if len(ids) > _MAX_NAMED else ""
    return f"This code could not finish {', '.join(ids[:_MAX_NAMED])}{more}: {problem}"
