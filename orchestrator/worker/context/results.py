"""This module decodes the stored data that an attempt reads: results of steps, and items of a fan-out."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from orchestrator.async_wrappers import off_event_loop
from orchestrator.backoff import Backoff, retry
from orchestrator.errors import LeaseLost, did_you_mean
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.queries import runs
from orchestrator.queries.run_status import step_named
from orchestrator.rules.state import StepState, TaskState
from orchestrator.saga.called_step_lookup import AnyStep
from orchestrator.saga.codec import ANY_JSON
from orchestrator.saga.parameters import Arguments
from orchestrator.store.artifacts import names_in
from orchestrator.store.content_store import FolderUnavailable, MissingFile
from orchestrator.worker.context.control_flow_exceptions import StoredDataMismatch, decode_stored, misuse
from orchestrator.worker.context.state import AttemptState

# How long an attempt waits for an artifact folder that is unavailable.
_OUTAGE_S = 30


def result_of(state: AttemptState, name: str) -> Any:
    """Returns the result of the named step, after checking that the attempt's task may read it."""
    run, task, program = state.claim.state, state.claim.task, state.program
    # A called step may read what the step of the graph that called it may.
    while (call := task.step_call) is not None:
        task = call.task
    own_name, graph = task.node.name, run.graph
    earlier = dict(run.lineage.after) if run.lineage else {}
    if name in earlier and (program.workflow is not None or name not in program.results):
        return _result_of_sibling(state, earlier[name])
    if earlier and (program.workflow is not None or name not in program.results):
        known = [*earlier, *program.results]
        raise misuse(
            f"This run comes after no child named {name!r}, and has no such step.{did_you_mean(name, known)}"
        )
    if program.workflow is not None and task.role != "hook":
        raise misuse(
            "ctx.result is for the steps of a graph. In a workflow, a call returns its step's result."
        )
    if name not in program.results:
        raise misuse(f"There is no step named {name!r}.{did_you_mean(name, program.results)}")
    # A compensation may also read its own step, and a hook any step. An unfinished step gives None.
    if name not in graph.nodes or not (
        task.role == "hook" or graph.follows(own_name, name) or (task.role == "undo" and name == own_name)
    ):
        problem = f"Step {own_name!r} asks for the result of {name!r}, which it does not follow"
        if name not in graph.nodes or program.graph.follows(own_name, name):
            raise StoredDataMismatch(f"{problem} in the plan that this run started with.")
        raise misuse(f"{problem}. Add it to after=.")
    return _step_result(state, name, run.steps.get(name))


def earlier_results(state: AttemptState) -> dict[str, Any]:
    """Returns the results of the child runs that this one comes after, by their names."""
    lineage = state.claim.state.lineage
    return {name: _result_of_sibling(state, run_id) for name, run_id in (lineage.after if lineage else ())}


def _result_of_sibling(state: AttemptState, run_id: str) -> Any:
    status = state.services.config.engine.read(partial(runs.status, stream=RUN_PREFIX + run_id))
    stored, what = step_named(status, None)[1]._stored(), f"The result of run {run_id!r}"
    return decode_run_result(state, status.saga, status.saga_version, stored, what)


def decode_run_result(state: AttemptState, saga: str, version: int, stored: Any, what: str) -> Any:
    """Decodes the result of another run, as plain JSON if this application lacks that run's saga."""
    program, result = state.services.config.registry.program(saga, version), load_artifacts(state, stored)
    if program is None or result is None:
        return decode_stored(ANY_JSON.decode_foreign, result, what)
    last = program.graph.plan.steps[-1]
    codec = program.results[last.name]
    return decode_stored(codec.decode_each if last.each else codec.decode, result, what)


def decode_result(state: AttemptState, task: TaskState, stored: Any) -> Any:
    """Decodes one stored result of a task's step."""
    what, codec = f"The stored result of step {task.node.name!r}", state.program.result_codec(task)
    assert codec is not None
    return decode_stored(codec.decode, load_artifacts(state, stored), what)


def decode_arguments(state: AttemptState, step: AnyStep, stored: Mapping[str, Any]) -> Arguments:
    """Decodes the stored arguments of a call of a step."""
    loaded = {name: load_artifacts(state, value) for name, value in stored.items()}
    decoded: Arguments = decode_stored(
        lambda each, _: step._parameters.decode(each), loaded, "A call's arguments"
    )
    return decoded


def decode_item(state: AttemptState) -> Any:
    """Decodes the list element that this attempt is to process, in a step that fans out over a list."""
    run, task = state.claim.state, state.claim.task
    step, item = task.node.name, run.item_of(task)
    # Compaction replaces a run's tasks with a snapshot, which keeps only the items that an undo may need.
    if run.tasks.get(task.id) is not task:
        raise LeaseLost(f"Run {run.id!r} has been compacted since this item was claimed. Stop.")

    def decode(stored: Any, what: str) -> Any:
        return state.program.item_codec(step, run.steps[step].model).decode(stored, what)

    return decode_stored(decode, item, f"Stored item {task.index} of step {step!r}")


def load_artifacts(state: AttemptState, stored: Any) -> Any:
    """Returns a stored value, after reading in any large results that were moved out to files.

    It waits out a short outage of the files' folder. A missing file escalates to an operator, because the
    run's compensations would need the file too.
    """
    if type(stored) not in (dict, list) or not names_in(stored):
        return stored
    load = partial(state.services.config.storage.artifacts.load, stored)
    try:
        return off_event_loop(partial(retry, load, FolderUnavailable, Backoff(_OUTAGE_S)))
    except MissingFile as error:
        raise StoredDataMismatch(str(error)) from None


def _step_result(state: AttemptState, name: str, step: StepState | None) -> Any:
    if step is None or step.unsettled > 0:
        return None
    # A step's own compensation never sees the value of its fallback.
    is_own = name == state.claim.task.node.name
    if step.items is not None:
        what = f"A stored result of step {name!r}"
        results = [None if is_own and task.error else task.result for task in step.tasks]
        return decode_stored(state.program.results[name].decode_each, load_artifacts(state, results), what)
    task = step.tasks[0] if step.tasks else step.preparation
    if task is None or task.phase != "completed":
        return None
    # A fallback may return None whatever the step's result type is.
    if task.error is not None and (task.result is None or is_own):
        return None
    return decode_result(state, task, task.result)
