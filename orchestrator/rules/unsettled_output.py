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
        task.past_spendings = task.past_spendings or {}
        for key in task.unsettled_spendings:
            spending = task.spendings.pop(key)
            task.past_spendings[key, spending.fence] = spending
        task.unsettled_spendings = None


def on_task_closed(state: RunState, task: TaskState) -> None:
    """Has the chunks of a step that has failed retracted, and those of any checkpoint that was not stored."""
    if task.phase == "completed" and task not in state.tasks_to_retract:
        settle(task, "")
    elif task.phase == "failed" and not state.is_workflow(task):
        for streams in (task.chunks or {}).values():
            for written in streams.values():
                written.settled = 0
    if any(unsettled_chunks(task)):
        state.tasks_to_retract[task] = None
    elif task.phase == "completed":
        task.chunks = None
