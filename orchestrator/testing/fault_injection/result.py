"""This module writes the report of a fault-injection test: what it covered, or the scenario that failed."""

import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent

from orchestrator.events.plan import StepPlan
from orchestrator.queries.run_status import RunStatus
from orchestrator.rules.state import OPEN_STATUSES
from orchestrator.saga.compiler import Program
from orchestrator.testing.fault_injection import faults
from orchestrator.testing.fault_injection.replay_comparison import THE_END
from orchestrator.testing.fault_injection.scenario_checker import ScenarioChecker, ScenarioResult
from orchestrator.testing.fault_injection.scenario_search import ScenarioSearch
from orchestrator.text import capitalize_first, counted, printable

REPLAY_VARIABLE = "ORCHESTRATOR_REPLAY"

_MAX_NAMED = 8


@dataclass(frozen=True, slots=True)
class Proof:
    """A `Proof` is the report that `prove` returns when a saga has passed every scenario of injected faults.

    `outcomes` counts the scenarios by the status of their run. `sampled` means that not every possible
    scenario ran, and that `seed` chose those that did. `left_out` lists what the proof did not test.
    """

    saga: str
    scenarios: int
    outcomes: dict[str, int]
    sampled: bool
    seed: int
    left_out: list[str]
    _summary: str

    def __str__(self) -> str:
        return "\n".join(
            map(printable, [self._summary, "Left out:", *(f"  - {each}" for each in self.left_out)])
        )


def passed_proof(
    programs: list[Program],
    baseline: ScenarioResult,
    checker: ScenarioChecker,
    search: ScenarioSearch,
    seed: int,
) -> Proof:
    """Returns the report of a fault-injection test in which every scenario passed.

    `baseline` is the result of the scenario without faults.
    """
    tried, singles, pairs = search.tried, search.singles, search.pairs
    missed = {"single fault": len(singles - tried), "pair": len(pairs - tried)}
    ends = ", ".join(
        f"{count:,} {status}{' until an operator acts' * (status in OPEN_STATUSES)}"
        for status, count in sorted(checker.outcomes.items())
    )
    summary = (
        f"Saga {baseline.status.saga!r} passed {counted(len(tried), 'scenario')}: no fault, "
        f"{counted(len(singles & tried), 'single fault')} and {counted(len(pairs & tried), 'pair')}. "
        f"Runs: {ends}."
    )
    if both := sum(is_resumed for wait, is_resumed in checker.waits.items() if wait.name != THE_END):
        summary += f" {counted(both, 'wait')} ran both ways: resumed in place, and entered again."
    if checker.retried:
        summary += f" In {checker.retried:,}, an operator had to retry what a fault had escalated."
    left_out = list(_left_out(programs, baseline, checker))
    if any(missed.values()):
        what = " and ".join(counted(count, noun) for noun, count in missed.items() if count)
        sampled = f"the limit of {search.limit:,}, so scenarios were sampled from seed {seed}"
        # Only a single fault that has run shows what can follow it.
        if missed["single fault"]:
            left_out.insert(0, f"at least {what}. The saga is too large for {sampled}. Raise scenarios=")
        else:
            left_out.insert(0, f"{what}. They are beyond {sampled}. scenarios={len(tried | pairs)} runs all")
    return Proof(
        baseline.status.saga, len(tried), checker.outcomes, any(missed.values()), seed, left_out, summary
    )


def replay_proof(result: ScenarioResult, seed: int) -> Proof:
    """Returns the report of a fault-injection test that replayed a single scenario, which passed."""
    saga, status = result.status.saga, result.status.status
    summary = (
        f"Saga {saga!r} passed 1 scenario, the replay of {faults.format_scenario(saga, result.scenario)!r}."
    )
    return Proof(saga, 1, {status: 1}, False, seed, ["every other scenario"], summary)


def failure_message(result: ScenarioResult) -> str:
    """Returns the message for a failed scenario: its faults, problem and history, and how to replay it."""
    saga, fault_lines = (
        result.status.saga,
        [f"{capitalize_first(words)}." for words in result.injected.values()],
    )
    if fault_lines:
        heading = [
            f"Saga {saga!r} fails in this scenario:",
            *(f"  {n}. {s}" for n, s in enumerate(fault_lines, 1)),
        ]
    else:
        heading = [f"Saga {saga!r} fails with no fault injected, so no fault was tried."]
    scenario = faults.format_scenario(saga, tuple(result.injected))
    lines = [
        *heading,
        *(result.problem or "").splitlines(),
        "History:",
        *indent(result.history, "  ").splitlines(),
    ]
    return "\n".join(
        map(printable, [*lines, f"Replay: {REPLAY_VARIABLE}={shlex.quote(scenario)} {_replay_command()}"])
    )


def crash_warning(status: RunStatus) -> str:
    """Returns the warning for a saga that fails even without a fault."""
    return printable(f"The proof of saga {status.saga!r} says little: {_without_faults(status)}.")


def _without_faults(status: RunStatus) -> str:
    error = status.error
    where = f" in {error.step!r}" if error and error.step else ""
    message = f": {error.message}" if error and error.message else ""
    cause = f" ({error.type}{where}{message})" if error else ""
    return f"with no fault, the run is {status.status}{cause}"


def _replay_command() -> str:
    """Returns the shell command that runs the current test or script again."""
    if test := os.environ.get("PYTEST_CURRENT_TEST"):
        # Its path is from pytest's root, which may be above the current folder.
        path, _, rest = test.rpartition(" (")[0].partition("::")
        files = (folder / path for folder in (Path.cwd(), *Path.cwd().parents))
        found = next((os.path.relpath(file) for file in files if file.is_file()), path)
        return shlex.join(["python", "-m", "pytest", f"{found}::{rest}"])
    return shlex.join(sys.orig_argv)


def _left_out(programs: list[Program], baseline: ScenarioResult, checker: ScenarioChecker) -> Iterator[str]:
    """Yields a description of each thing that a fault-injection test did not cover.

    `programs` has the saga under test first, and then the other sagas that ran.
    """
    status, own = baseline.status, baseline.status.saga
    steps = {
        (each.graph.plan.saga, step.name): step
        for each in programs
        for step in (*each.graph.plan.steps, *_called_steps(each))
    }

    def named(keys: Iterable[tuple[str, str]]) -> str:
        names = [repr(step) if saga == own else f"{step!r} of {saga!r}" for saga, step in keys]
        more = [f"{len(names) - _MAX_NAMED:,} more"] if len(names) > _MAX_NAMED else []
        return ", ".join(names[:_MAX_NAMED] + more)

    for saga in sorted(checker.cut_short):
        yield f"what follows round {checker.rounds:,} of {saga!r}, where its run was cancelled. Raise rounds="
    if status.status != "completed" and not (status.status == "cancelled" and own in checker.cut_short):
        yield f"the way to completion: {_without_faults(status)}"
    if names := named(key for key in steps if key not in checker.reached):
        yield f"steps that no scenario reached: {names}"
    if names := named(key for key, step in steps.items() if step.remote and key in checker.reached):
        yield f"what external agents do in {names}. Their results came from remote=, or were None"
    if checker.check is None:
        yield "whether the effects are right, and are undone. Give check="
    if waits := [str(wait) for wait, resumed in checker.waits.items() if not resumed]:
        yield f"going on in place from {', '.join(waits[:_MAX_NAMED])}"
    for repeat in list(checker.repeats.values())[:_MAX_NAMED]:
        yield f"an effect before a wait that repeats, which check accepts. {str(repeat).removesuffix('.')}"
    for call, workflow in list(checker.direct_io.items())[:_MAX_NAMED]:
        yield f"I/O outside a step, which check accepts: {workflow} {call}"
    if unused := sorted({name for name, _ in checker.subject.external_inputs.signals} - checker.signalled):
        yield f"signals that no step waited for: {', '.join(map(repr, unused))}"
    if unused := sorted(
        {words for words, _ in checker.subject.external_inputs.answers.pairs} - checker.answered
    ):
        yield f"answers in answers= whose words no question had: {', '.join(map(repr, unused))}"
    if unused := sorted(
        checker.subject.external_inputs.results.keys() - {step for _, step in checker.reached}
    ):
        yield f"results in remote= that no step asked for: {', '.join(map(repr, unused))}"
    if checker.diverged:
        scenarios = counted(checker.diverged, "scenario")
        yield f"faults in {scenarios} that went another way. Does reset() reset all?"
    yield (
        "three faults at once; faults in hooks, fallbacks, when= and each=; timeouts, except those of "
        "questions; overlaps; views"
    )


def _called_steps(program: Program) -> list[StepPlan]:
    return [step._plan for step in program.called.all()] if program.called else []
