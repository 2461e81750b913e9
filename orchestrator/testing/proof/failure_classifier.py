"""Tells the failures that a saga's own code raises from those that were injected."""

from collections import Counter

from orchestrator.engine.claimed_task import ClaimedTask
from orchestrator.rules.commands import FailTask
from orchestrator.rules.common import must_stop, task_name
from orchestrator.rules.failures import has_attempts
from orchestrator.rules.state import RunState, TaskState
from orchestrator.testing.proof.execution import ExecutionResult
from orchestrator.text import capital

# A compensation that is to go last outlasts so many attempts of another.
_OUTLASTED = 20


class FailureClassifier:
    """An error of the saga's own is a fault by itself, unless it is `Permanent`, which is said on purpose."""

    def __init__(self) -> None:
        self.complaint: str | None = None
        self.has_crashed = False
        # By run and task.
        self.executions = Counter[tuple[str, int]]()
        # The tasks whose latest execution failed by itself, and those that had succeeded but for a fault.
        self._failing: dict[tuple[str, int], ClaimedTask] = {}
        self._robbed: dict[tuple[str, int], str | None] = {}

    def note(self, grant: ClaimedTask, outcome: ExecutionResult, *, is_held: bool) -> None:
        key, report = (grant.state.id, grant.task.id), outcome.report
        self.executions[key] += 1
        if not is_held:
            return
        self._failing.pop(key, None)
        if isinstance(report, FailTask) and report.escalate:
            self._failing[key] = grant
            what = capital(task_name(grant.task.node.name, grant.task.role, grant.task.index))
            self.complaint = self.complaint or (
                f"{what} does not match what it has stored, so the run stops for a person:\n"
                f"{report.error.message}"
            )
        elif outcome.was_robbed:
            self._robbed[key] = outcome.checkpoint
        elif isinstance(report, FailTask) and not outcome.was_injected:
            self._failing[key] = grant
            if _is_last_straw(grant, report):
                self.has_crashed |= report.wait is None
                # A checkpoint that has been stored since is not what fails.
                is_repeat = key in self._robbed and self._robbed[key] not in (grant.task.memos or ())
                self.complaint = self.complaint or _complaint(grant.task, report, is_repeat)

    def is_own(self, state: RunState, task: TaskState) -> bool:
        """A child's failure is judged in the child."""
        return (state.id, task.id) in self._failing and not (task.error and task.error.type == "RunFailed")

    def has_struggling_undo(self) -> bool:
        """One that may only be waiting for another's effect."""
        tasks = (grant.task for grant in self._failing.values())
        return any(
            each.role == "undo" and each.phase == "delayed" and each.attempts < _OUTLASTED for each in tasks
        )


def _is_last_straw(grant: ClaimedTask, report: FailTask) -> bool:
    if report.permanent or must_stop(grant.state, grant.task):
        return False
    return report.hopeless or not has_attempts(grant.task)


def _complaint(task: TaskState, report: FailTask, had_succeeded: bool) -> str | None:
    if had_succeeded:
        how = "had succeeded, and cannot run twice"
    elif task.role in ("undo", "hook"):
        how = "fails by itself on every attempt"
    else:
        return None
    what = capital(task_name(task.node.name, task.role, task.index))
    return f"{what} {how}:\n{report.error.traceback or report.error}".rstrip()
