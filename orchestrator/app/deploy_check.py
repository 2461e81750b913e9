"""This module checks before a deploy that an application's code can continue what the database holds."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from orchestrator.app.replay_check import Problem, ReplayCheck
from orchestrator.app.runtime import Runtime
from orchestrator.coordination.entities.queries import stored_state
from orchestrator.errors import InvalidInput
from orchestrator.events.decoding import Unreadable, decode
from orchestrator.events.envelope import ENTITY_PREFIX, RUN_PREFIX
from orchestrator.events.types import ItemsListed
from orchestrator.history.replay import current_state
from orchestrator.observability.error_text import PROCESS
from orchestrator.queries import non_run_streams, runs
from orchestrator.queries.non_run_streams import head_of
from orchestrator.queries.run_search import RunFilter
from orchestrator.queries.run_status import RunStatus, StepStatus
from orchestrator.queries.saga_plans import Plans
from orchestrator.rules.graph import Graph
from orchestrator.rules.lanes import CALL_PARTS, CodeRef, read_lane
from orchestrator.rules.state import OPEN_STATUSES, CallState, RunState, TaskState
from orchestrator.rules.undo import is_final
from orchestrator.saga.codec import Codec
from orchestrator.saga.compiler import Program
from orchestrator.store import log
from orchestrator.store.artifacts import Artifacts
from orchestrator.store.connection import Connection
from orchestrator.store.content_store import MissingFile
from orchestrator.store.database import Finding
from orchestrator.text import counted

_OPEN_RUNS = RunFilter(
    statuses=list(OPEN_STATUSES), saga=None, labels={}, since_us=None, until_us=None, after=None, limit=500
)
_MAX_NAMED = 10
_MAX_FINDINGS = 50
_ENTITY_PAGE = 200


def open_runs(runtime: Runtime) -> list[Finding]:
    """Returns a finding for each reason why this application's code could not finish some unfinished runs.

    A completed child of an unfinished run is checked too, because that child may still be undone.
    """
    # By a problem's key: the problem of the first run that has it, and the ids of all such runs.
    groups: dict[object, tuple[Problem, dict[str, None]]] = {}

    def add(run_id: str, problem: Problem) -> None:
        groups.setdefault(problem.key, (problem, {}))[1][run_id] = None

    count = 0
    with closing(ReplayCheck(runtime)) as replays:
        for status, graph, state in _runs_to_check(runtime):
            count += status.ended_at is None
            if text := next(_problems(runtime, status, graph, state), None):
                add(status.id, Problem(text, text))
            problem = replays.problem_of(state) if state else None
            # A replay also fails on a value that cannot be decoded, so only a divergence would be news.
            if problem and not (text and problem.key == problem.text):
                add(status.id, problem)
    for stream, code in _code_of_open_hooks(runtime):
        if not runtime.registry.has(code):
            add(stream.removeprefix(RUN_PREFIX), Problem(text := f"it lacks {code}.", text))
    worst = sorted(groups.values(), key=lambda group: (not group[0].is_certain, -len(group[1])))
    found = [_finding(problem, list(ids)) for problem, ids in worst[:_MAX_FINDINGS]]
    if rest := worst[_MAX_FINDINGS:]:
        others = Problem(None, "for other reasons.", rest[0][0].is_certain)
        found.append(_finding(others, list({run: None for _, ids in rest for run in ids})))
    replayed = f" It follows the records of {counted(replays.count, 'workflow')}." if replays.count else ""
    return found or [Finding("runs", "ok", f"This code can finish every open run ({count:,}).{replayed}")]


def entities(runtime: Runtime) -> list[Finding]:
    """Returns a finding for each reason why the stored states of the application's entities do not decode."""
    keys_by_problem: dict[tuple[str, str], list[str]] = {}
    count = 0
    for entity in (declared := runtime.registry.entities()):
        decoder = entity._state().codec.decode
        for key, stored in _stored_states(runtime, entity.name):
            count += 1
            if problem := _decode_error(decoder, stored, "the stored state"):
                keys_by_problem.setdefault((entity.name, problem), []).append(key)
    worst = sorted(keys_by_problem.items(), key=lambda each: -len(each[1]))
    found = [
        Finding("entities", "fault", f"This code could not call {name!r} for {_named(keys)}: {problem}")
        for (name, problem), keys in worst[:_MAX_FINDINGS]
    ]
    if rest := sum(len(keys) for _, keys in worst[_MAX_FINDINGS:]):
        found.append(Finding("entities", "fault", f"This code could not read {rest:,} more stored states."))
    if declared and not found:
        return [Finding("entities", "ok", f"This code can read every stored state ({count:,}).")]
    return found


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


def _runs_to_check(runtime: Runtime) -> Iterator[tuple[RunStatus, Graph, RunState | None]]:
    """Yields the open runs, and their completed children that may still be undone.

    Each comes with its recorded graph, and with its state if it is a workflow or has called steps.
    """
    # Each search comes with the ids of the only runs that matter among those it finds, if that is known.
    searches: list[tuple[RunFilter, set[str] | None]] = [(_OPEN_RUNS, None)]
    while searches:
        run_filter, wanted = searches.pop()
        page = runtime.read(partial(_read_page, run_filter=run_filter))
        if len(page) == run_filter.limit:
            last, _, _ = page[-1]
            searches.append((replace(run_filter, after=last.id), wanted))
        for status, graph, has_children in page:
            if wanted is not None and status.id not in wanted:
                continue
            state = None
            if graph.plan.workflow or len(status.steps) > len(graph.nodes):
                try:
                    state = runtime.read(partial(current_state, stream=RUN_PREFIX + status.id))
                except Unreadable as fault:
                    runtime.engine.cache.log_once(f"{fault} Its calls are not checked.")
            if has_children:
                children = replace(_OPEN_RUNS, statuses=["completed"], parent=status.id)
                searches.append((children, _children_to_undo(state) if state else None))
            yield status, graph, state


def _code_of_open_hooks(runtime: Runtime) -> Iterator[tuple[str, CodeRef]]:
    """Yields the functions of each unfinished hook and of the steps that it is calling, with its run."""
    hooks = runtime.read(lambda connection, _: runs.open_hooks(connection))
    for stream in dict.fromkeys(stream for stream, _ in hooks):
        for task in runtime.database.read(partial(runs.failed_or_open_tasks, stream=stream)):
            code = read_lane(task.lane).code if task.lane else None
            if code and (task.role == "hook" or code.is_called):
                yield stream, code


def _children_to_undo(state: RunState) -> set[str]:
    return {child.id for child in state.children.values() if not (child.detached or is_final(state, child))}


def _stored_states(runtime: Runtime, entity: str) -> Iterator[tuple[str, Any]]:
    """Yields the key and the stored state of each entity of one kind whose state a handler has changed."""

    def read_page(connection: Connection, after: str | None) -> list[tuple[str, list[Any]]]:
        records = non_run_streams.latest_under(connection, ENTITY_PREFIX, f"{entity}:", after, _ENTITY_PAGE)
        return [
            (each.stream.removeprefix(ENTITY_PREFIX), stored_state(connection, each.stream, head_of(each)))
            for each in records
        ]

    after = None
    while page := runtime.database.read(partial(read_page, after=after)):
        yield from ((name.partition(":")[2], stored[0]) for name, stored in page if stored)
        after = page[-1][0]


def _read_page(
    connection: Connection, plans: Plans, run_filter: RunFilter
) -> list[tuple[RunStatus, Graph, bool]]:
    """Returns a page of runs, each with its recorded graph of steps and whether it has child runs."""
    statuses = runs.search(connection, plans, run_filter)
    plans_of_runs = runs.plans_and_children(connection, [RUN_PREFIX + status.id for status in statuses])
    found = [(status, *plans_of_runs[RUN_PREFIX + status.id]) for status in statuses]
    return [(status, plans.graph(connection, plan), has_children) for status, plan, has_children in found]


def _problems(runtime: Runtime, status: RunStatus, graph: Graph, state: RunState | None) -> Iterator[str]:
    """Yields the reasons why this application's code could not finish one run."""
    needed = [
        action.code
        for node, role, action in graph.actions()
        if action.code and (role == "hook" or _may_run(role, status, status.steps[node.name]))
    ]
    calls = list(_calls_in_use(state)) if state else []
    needed += [code for _, codes in calls for code in codes]
    program, artifacts = (
        runtime.registry.program(status.saga, status.saga_version),
        runtime.config.storage.artifacts,
    )
    if program is None:
        if needed:
            yield f"it has no version {status.saga_version} of {_saga_or_handler(status.saga, state)}."
        return
    if needed and graph.plan.workflow != program.graph.plan.workflow:
        was = "a workflow" if graph.plan.workflow else "a graph"
        yield f"saga {status.saga!r} was {was}, and is not now. Declare a new version of the saga."
    yield from (f"it lacks {code}." for code in needed if program.function(code) is None)
    yield from _added_compensations(program.graph, graph, status)
    if needed:
        yield from filter(None, _decode_errors(program, graph, status, artifacts))
    for call, codes in calls:
        assert state is not None
        yield from filter(None, _problems_of_call(program, artifacts, state, call, codes))
    if needed and any(step.items for step in status.steps.values()):
        for record in runtime.read(
            lambda connection, _: log.of_type(connection, RUN_PREFIX + status.id, "ItemsListed")
        ):
            page = decode(record)
            if isinstance(page, ItemsListed) and any(code.step == page.step for code in needed):
                what, decoder = f"a stored item of step {page.step!r}", partial(_decode_item, program, page)
                yield from filter(None, (_decode_error(decoder, item, what) for item in page.items))


def _saga_or_handler(saga: str, state: RunState | None) -> str:
    if (entity := state and state.source and state.source.entity) is None:
        return f"saga {saga!r}"
    return f"handler {saga.removeprefix(f'{entity}.')!r} of entity {entity!r}"


def _calls_in_use(state: RunState) -> Iterator[tuple[CallState, list[CodeRef]]]:
    """Yields each of a run's calls of steps, with the functions of its step that it may still execute."""
    for task in state.tasks.values():
        if task.call is None:
            continue
        pending, is_open = task.pending_undo, task.id in state.open
        may_run = {
            "do": is_open and task.call.batch is None,
            "fallback": task.call.status is None,
            "undo": _may_be_undone(state, task) and not (pending and pending.is_done and not is_open),
        }
        yield (
            task.call,
            [each.code for role, each in task.node.actions.items() if each.code and may_run[role]],
        )


def _may_be_undone(state: RunState, task: TaskState) -> bool:
    return not is_final(state, task) and (
        task.id in state.open or task.starts > 0 or task.phase == "completed"
    )


def _problems_of_call(
    program: Program, artifacts: Artifacts, state: RunState, call: CallState, codes: list[CodeRef]
) -> Iterator[str | None]:
    """Checks a call against the step that now has its name. `codes` are the functions that it may run."""
    task, name, parts = call.own, call.own.node.plan.name, {code.part for code in codes}
    if program.called is None or (step := program.called.find(name)) is None:
        return
    may_undo, undo_gets_arguments = CALL_PARTS["undo"] in parts, step._undo_gets_arguments
    if step._plan.undo and not task.node.plan.undo and _may_be_undone(state, task) and not task.pending_undo:
        yield (
            f"step {name!r} now has a compensation, which would not run for the calls that were made without "
            "it. Put it on a step with a new name, or let those runs end first."
        )

    def decode_arguments(stored: dict[str, Any], _: str) -> object:
        return step._parameters.decode({key: artifacts.load(value) for key, value in stored.items()})

    if CALL_PARTS["do"] in parts or (may_undo and undo_gets_arguments):
        yield _decode_error(decode_arguments, call.arguments, f"the stored arguments of step {name!r}")
    is_replayed = call.status == "completed" and call.task.id in state.open
    if task.result is not None and (may_undo or is_replayed):
        decoder = partial(_decode_result, step._result_codec(), artifacts)
        yield _decode_error(decoder, task.result, f"the stored result of step {name!r}")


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


def _decode_errors(
    program: Program, graph: Graph, status: RunStatus, artifacts: Artifacts
) -> Iterator[str | None]:
    """Tries to decode a run's stored input and results with the current code. Yields each error, or None."""
    yield _decode_error(program.input.decode, status._stored(), f"the stored input of saga {status.saga!r}")
    # Nothing in its own run reads a workflow's result, which may be the input of `continue_as_new`.
    for name, step in () if graph.plan.workflow else status.steps.items():
        if (
            name in graph.nodes
            and name in program.results
            and step.result is not None
            and step.status != "compensated"
        ):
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


def _finding(problem: Problem, ids: list[str]) -> Finding:
    if problem.is_certain:
        return Finding("runs", "fault", f"This code could not finish {_named(ids)}: {problem.text}", ids)
    return Finding(
        "runs", "warning", f"This code was not fully checked against {_named(ids)}: {problem.text}", ids
    )


def _named(names: list[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return f"{', '.join(names[:_MAX_NAMED])}{more}"
