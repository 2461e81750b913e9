"""This module tells the failures that a saga's own code raises from those that a test has injected."""

from collections import Counter

from orchestrator.errors import BudgetExceeded
from orchestrator.events.descriptions import task_name
from orchestrator.rules.failures import FailTask, has_attempts
from orchestrator.rules.state import RunState, TaskState
from orchestrator.rules.tasks import must_stop
from orchestrator.scheduling.claim import ClaimedTask
from orchestrator.testing.fault_injection.attempt_execution import ExecutionResult
from orchestrator.testing.fault_injection.runs_under_test import is_workflow_function
from orchestrator.text import capitalize_first

# A compensation that the fault `last` postpones waits for up to this many attempts of another one.
_MAX_OUTLASTED_ATTEMPTS = 20
# A function that lets the failure of a child run or of a called step escape fails with one of these.
_PASSED_ON = "RunFailed", "StepFailed", "InjectedFault", "InjectedRefusal"


class FailureClassifier:
    """A `FailureClassifier` watches one test run of a saga for failures that no injected fault explains.

    `problem` describes the first such failure that fails the test. `has_crashed` means that a task used up
    its attempts on errors of its own. A `Permanent` error counts as neither, because a step raises it on
    purpose.
    """

    def __init__(self) -> None:
        self.problem: str | None = None
        self.has_crashed = False
        # A function has differed from what it had stored.
        self.has_diverged = False
        # How often each task has been executed, by run id and task number.
        self.executions = Counter[tuple[str, int]]()
        # The tasks whose latest execution failed without an injected fault.
        self._failing: dict[tuple[str, int], ClaimedTask] = {}
        # The tasks that had succeeded when a fault was injected, each with the checkpoint that had, if any.
        self._succeeded_before: dict[tuple[str, int], str | None] = {}

    def record(self, claimed: ClaimedTask, outcome: ExecutionResult, *, holds_claim: bool) -> None:
        """Records how a task's execution ended. If it had lost its claim, its outcome is ignored."""
        key, report = (claimed.state.id, claimed.task.id), outcome.report
        self.executions[key] += 1
        if not holds_claim:
            return
        self._failing.pop(key, None)
        if isinstance(report, FailTask) and report.escalate:
            self._failing[key] = claimed
            what, self.has_diverged = _name_of(claimed), True
            self.problem = self.problem or (
                f"{what} does not match what it has stored, so the run stops for an operator:\n"
                f"{report.error.message}"
            )
        elif outcome.had_succeeded:
            self._succeeded_before[key] = outcome.checkpoint
        elif isinstance(report, FailTask) and not outcome.was_injected:
            self._failing[key] = claimed
            if _is_final_failure(claimed, report):
                self.has_crashed |= report.wait is None
                # If that checkpoint has been stored since, then repeating it is not what fails.
                # Nor is it if the function has only passed on how one of its calls or waits has ended.
                is_repeat = (
                    report.wait is None
                    and key in self._succeeded_before
                    and self._succeeded_before[key] not in (claimed.task.calls or ())
                )
                self.problem = self.problem or _describe_problem(claimed, report, is_repeat)

    def failed_by_itself(self, state: RunState, task: TaskState) -> bool:
        """Returns whether the task's latest failure was its own, and not injected, a call's or a child's."""
        is_passed_on = task.error is not None and task.error.type in _PASSED_ON
        return (state.id, task.id) in self._failing and not is_passed_on

    def has_retrying_compensation(self) -> bool:
        """Returns whether a compensation has failed without an injected fault, and is waiting to retry.

        It may be failing because it depends on another compensation that has not run yet.
        """
        tasks = (claimed.task for claimed in self._failing.values())
        return any(
            each.role == "undo" and each.phase == "delayed" and each.attempts < _MAX_OUTLASTED_ATTEMPTS
            for each in tasks
        )


def _is_final_failure(claimed: ClaimedTask, report: FailTask) -> bool:
    """Returns whether an unintended error has failed the task, and no retry will follow.

    It counts as intended if it is `Permanent` or `BudgetExceeded`, or if the task had been told to stop.
    """
    is_intended = report.permanent or report.error.type == BudgetExceeded.__name__
    if is_intended or must_stop(claimed.state, claimed.task):
        return False
    return report.retry_is_useless or not has_attempts(claimed.task)


def _name_of(claimed: ClaimedTask) -> str:
    task = claimed.task
    if is_workflow_function(claimed):
        return f"Workflow {task.node.name!r}"
    return capitalize_first(task_name(task.node.name, task.role, task.index))


def _describe_problem(claimed: ClaimedTask, report: FailTask, had_succeeded: bool) -> str | None:
    if had_succeeded:
        how = "had succeeded, and cannot run twice"
    elif claimed.task.role in ("undo", "hook"):
        how = "fails by itself on every attempt"
    else:
        return None
    return f"{_name_of(claimed)} {how}:\n{report.error.traceback or report.error}".rstrip()
