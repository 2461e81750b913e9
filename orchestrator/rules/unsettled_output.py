"""This module tracks which of a task's chunks and spending belong only to its current attempt.

What a step writes or spends is *settled* once the step stores its next `ctx` call, since every later pass
reaches that call again by the same path. Inside a checkpoint, it is settled when that checkpoint is stored. A
workflow's own function always takes the same path, so its output is settled at once. If an attempt fails, its
unsettled chunks are retracted, and the retry's spending is counted in addition to its own.

The functions here are called by the evolve functions of other modules, and produce no events.
"""

from collections.abc import Iterator

from orchestrator.rules.state import RunState, TaskState


def settle(task: TaskState, stored_call: str) -> None:
    """Settles what a task has written and spent before or inside a `ctx` call that it has now stored."""
    for within in ("", stored_call) if task.chunks else ():
        for written in (task.chunks or {}).get(within, {}).values():
            written.settled = len(written.values)
    if task.unsettled_spendings:
        unsettled = task.unsettled_spendings.items()
        task.unsettled_spendings = {
            key: within for key, within in unsettled if within not in ("", stored_call)
        }


def unsettled_chunks(task: TaskState) -> Iterator[tuple[str, str, int]]:
    """Yields each checkpoint and stream in which the task has unsettled chunks, and how many come before."""
    for within, streams in (task.chunks or {}).items():
        for name, written in streams.items():
            if len(written.values) > written.settled:
                yield within, name, written.settled


def discard(state: RunState, task: TaskState) -> None:
    """Discards what is unsettled, now that the task's attempt has failed or lost its claim."""
    if any(unsettled_chunks(task)):
        state.tasks_to_retract[task] = None
    if task.unsettled_spendings and task.spendings:
        for key in task.unsettled_spendings:
            del task.spendings[key]
        task.unsettled_spendings = None


def on_task_closed(state: RunState, task: TaskState) -> None:
    """Frees a task's chunks if it has completed, and has those of a step that has failed retracted."""
    if task.phase == "completed" and task not in state.tasks_to_retract:
        task.chunks = None
    elif task.phase == "failed" and not state.is_workflow(task):
        for streams in (task.chunks or {}).values():
            for written in streams.values():
                written.settled = 0
        discard(state, task)
