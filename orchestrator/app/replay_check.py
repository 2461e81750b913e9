"""This module replays open workflows against an application's code, to find those that would diverge."""

import re
from dataclasses import replace
from typing import NamedTuple

from orchestrator.app.dry_attempt import Difference, DryAttempt, PrivateLoop, Verdict
from orchestrator.app.runtime import Runtime
from orchestrator.durations import in_words
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.queries import runs
from orchestrator.rules.state import OPEN_STATUSES, RunState
from orchestrator.thread_pool import ThreadPool

# One function gets this long, and a little more for each call in its record.
TIMEOUT_S = 15.0
_TIMEOUT_PER_CALL_S = 0.002
# Matches what differs from run to run in one side of a difference: arguments, an error's message and numbers.
_DETAILS = re.compile(r"(?: with |: ).*|\d+", re.DOTALL)


class Problem(NamedTuple):
    """A `Problem` says why some code could not finish a run. The runs with the same `key` share a finding.

    If `is_certain` is false, it says only why the run could not be checked.
    """

    key: object
    text: str
    is_certain: bool = True


class ReplayCheck:
    """A `ReplayCheck` replays workflows one at a time, with no effects. `count` says how many it replayed."""

    def __init__(self, runtime: Runtime) -> None:
        self.count = 0
        self._runtime = runtime
        self._config = replace(runtime.config, threads=ThreadPool())
        self._loop = PrivateLoop()
        # A thread cannot be stopped, so a workflow that has hung once is not replayed again.
        self._hung: dict[tuple[str, int], Problem] = {}

    def close(self) -> None:
        self._config.threads.stop_idle_threads()
        self._loop.close()

    def problem_of(self, run: RunState) -> Problem | None:
        """Replays a run's function, if it is a workflow that has begun and will go on. It changes `run`."""
        plan = run.graph.plan
        step = run.steps.get(run.graph.roots[0]) if plan.workflow and not run.undoing else None
        task = step.tasks[0] if step and step.tasks else None
        if task is None or task.id not in run.open or not (task.calls or task.wait):
            return None
        if task.action.code is None or not self._runtime.registry.has(task.action.code):
            return None
        if hung := self._hung.get((plan.saga, plan.version)):
            return hung
        self.count += 1
        timeout_s = TIMEOUT_S + len(task.calls or ()) * _TIMEOUT_PER_CALL_S
        verdict = DryAttempt(self._config, self._loop, run, task).replay(timeout_s)
        if verdict.has_timed_out:
            self._loop.close()
            self._loop = PrivateLoop()
            text = (
                f"workflow {plan.saga!r} had not reached the end of its record after {in_words(timeout_s)}."
            )
            return self._hung.setdefault((plan.saga, plan.version), Problem(text, text, is_certain=False))
        problem = _problem(run, verdict)
        # A handler that has ended meanwhile was replayed with the state that it had left.
        return problem if problem and self._is_open(run.id) else None

    def _is_open(self, run_id: str) -> bool:
        stream = RUN_PREFIX + run_id
        statuses = self._runtime.read(lambda connection, _: runs.brief_statuses(connection, [stream]))
        return statuses[stream].status in OPEN_STATUSES


def _problem(run: RunState, verdict: Verdict) -> Problem | None:
    workflow = f"workflow {run.graph.plan.saga!r}"
    if (difference := verdict.difference) is not None:
        sides = (_DETAILS.sub("", side) for side in (difference.recorded, difference.instead))
        return Problem((workflow, difference.line, *sides), _divergence(workflow, run.id, difference))
    if verdict.mismatch:
        text = f"{workflow} would escalate. {verdict.mismatch}"
        return Problem(text, text)
    if verdict.obstacle:
        text = f"{workflow} cannot be replayed here, because {verdict.obstacle}."
        return Problem(text, text, is_certain=False)
    return None


def _divergence(workflow: str, run_id: str, difference: Difference) -> str:
    return (
        f"{workflow} would diverge{f' at {difference.line}' if difference.line else ''}. The record of "
        f"{run_id} has {difference.recorded}, but this code {difference.instead}. Guard the change with "
        "ctx.changed, or declare a new version of the workflow."
    )
