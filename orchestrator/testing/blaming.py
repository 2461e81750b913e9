"""Tells the failures that a saga's own code raises from those that were injected."""

from collections import Counter

from orchestrator.engine.taking import Grant
from orchestrator.rules.basics import must_stop
from orchestrator.rules.commands import Fail
from orchestrator.rules.failing import has_attempts
from orchestrator.rules.naming import task_name
from orchestrator.rules.state import RunState, Task
from orchestrator.testing.executing import Outcome
from orchestrator.wording import capital

# A compensation that is to go last outlasts so many attempts of another.
_OUTLASTED = 20


class Blame:
    """An error of the saga's own is a fault by itself, unless it is `Permanent`, which is said on purpose."""

    def __init__(self) -> None:
        self.complaint: str | None = None
        self.has_crashed = False
        # By run and task.
        self.executions = Counter[tuple[str, int]]()
        # The tasks whose latest execution failed by itself, and those that had succeeded but for a fault.
        self._failing: dict[tuple[str, int], Grant] = {}
        self._robbed: dict[tuple[str, int], str | None] = {}

    def note(self, grant: Grant, outcome: Outcome, *, is_held: bool) -> None:
        key, report = (grant.state.id, grant.task.id), outcome.report
        self.executions[key] += 1
        if not is_held:
            return
        self._failing.pop(key, None)
        if isinstance(report, Fail) and report.escalate:
            self._failing[key] = grant
            what = capital(task_name(grant.task.node.name, grant.task.role, grant.task.index))
            self.complaint = self.complaint or (
                f"{what} does not match what it has stored, so the run stops for a person:\n"
                f"{report.error.message}"
            )
        elif outcome.was_robbed:
            self._robbed[key] = outcome.checkpoint
        elif isinstance(report, Fail) and not outcome.was_injected:
            self._failing[key] = grant
            if _is_last_straw(grant, report):
                self.has_crashed |= report.wait is None
                # A checkpoint that has been stored since is not what fails.
                is_repeat = key in self._robbed and self._robbed[key] not in (grant.task.memos or ())
                self.complaint = self.complaint or _complaint(grant.task, report, is_repeat)

    def is_own(self, state: RunState, task: Task) -> bool:
        """A child's failure is judged in the child."""
        return (state.id, task.id) in self._failing and not (task.error and task.error.type == "RunFailed")

    def has_struggling_undo(self) -> bool:
        """One that may only be waiting for another's effect."""
        tasks = (grant.task for grant in self._failing.values())
        return any(
            each.role == "undo" and each.phase == "delayed" and each.attempts < _OUTLASTED for each in tasks
        )


def _is_last_straw(grant: Grant, report: Fail) -> bool:
    if report.permanent or must_stop(grant.state, grant.task):
        return False
    return report.hopeless or not has_attempts(grant.task)


def _complaint(task: Task, report: Fail, had_succeeded: bool) -> str | None:
    if had_succeeded:
        how = "had succeeded, and cannot run twice"
    elif task.role in ("undo", "hook"):
        how = "fails by itself on every attempt"
    else:
        return None
    what = capital(task_name(task.node.name, task.role, task.index))
    return f"{what} {how}:\n{report.error.traceback or report.error}".rstrip()
