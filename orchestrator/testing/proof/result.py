"""What a proof says: how much it has tried and what it left out, or the scenario that fails."""

import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent

from orchestrator.events.plan import Plan
from orchestrator.queries.run_status import RunStatus
from orchestrator.rules.state import OPEN_STATUSES
from orchestrator.testing.proof import faults
from orchestrator.testing.proof.checks import ScenarioChecker, Trial
from orchestrator.testing.proof.scenario_search import Explorer
from orchestrator.text import capital, counted, safe

REPLAY = "ORCHESTRATOR_REPLAY"

_MAX_NAMED = 8


@dataclass(frozen=True, slots=True)
class Proof:
    """`outcomes` counts the scenarios by their run's status. `sampled`: not all ran, and `seed` chose."""

    saga: str
    scenarios: int
    outcomes: dict[str, int]
    sampled: bool
    seed: int
    left_out: list[str]
    _summary: str

    def __str__(self) -> str:
        return "\n".join(map(safe, [self._summary, "Left out:", *(f"  - {each}" for each in self.left_out)]))


def passed(plans: list[Plan], plain: Trial, judge: ScenarioChecker, explorer: Explorer, seed: int) -> Proof:
    tried, singles, pairs = explorer.tried, explorer.singles, explorer.pairs
    missed = {"single fault": len(singles - tried), "pair": len(pairs - tried)}
    ends = ", ".join(
        f"{count:,} {status}{' until a person acts' * (status in OPEN_STATUSES)}"
        for status, count in sorted(judge.outcomes.items())
    )
    summary = (
        f"Saga {plain.status.saga!r} passed {counted(len(tried), 'scenario')}: no fault, "
        f"{counted(len(singles & tried), 'single fault')} and {counted(len(pairs & tried), 'pair')}. "
        f"Runs: {ends}."
    )
    if both := sum(judge.waits.values()):
        summary += f" {counted(both, 'wait')} ran both ways: resumed in place, and entered again."
    if judge.retried:
        summary += f" In {judge.retried:,}, a person had to retry what a fault had escalated."
    left_out = list(_gaps(plans, plain, judge))
    if any(missed.values()):
        what = " and ".join(counted(count, noun) for noun, count in missed.items() if count)
        sampled = f"the budget of {explorer.budget:,}, so scenarios were sampled from seed {seed}"
        # Only a single fault that has run shows what can follow it.
        if missed["single fault"]:
            left_out.insert(0, f"at least {what}. The saga is too large for {sampled}. Raise budget=")
        else:
            left_out.insert(0, f"{what}. They are beyond {sampled}. budget={len(tried | pairs)} runs all")
    return Proof(plain.status.saga, len(tried), judge.outcomes, any(missed.values()), seed, left_out, summary)


def replayed(trial: Trial, seed: int) -> Proof:
    saga, status = trial.status.saga, trial.status.status
    summary = f"Saga {saga!r} passed 1 scenario, the replay of {faults.written(saga, trial.scenario)!r}."
    return Proof(saga, 1, {status: 1}, False, seed, ["every other scenario"], summary)


def failed(trial: Trial) -> str:
    saga, told = trial.status.saga, [f"{capital(words)}." for words in trial.struck.values()]
    if told:
        story = [f"Saga {saga!r} fails in this scenario:", *(f"  {n}. {s}" for n, s in enumerate(told, 1))]
    else:
        story = [f"Saga {saga!r} fails with no fault injected, so no fault was tried."]
    scenario = faults.written(saga, tuple(trial.struck))
    lines = [
        *story,
        *(trial.complaint or "").splitlines(),
        "History:",
        *indent(trial.history, "  ").splitlines(),
    ]
    return "\n".join(map(safe, [*lines, f"Replay: {REPLAY}={shlex.quote(scenario)} {_command()}"]))


def crashed(status: RunStatus) -> str:
    return safe(f"The proof of saga {status.saga!r} says little: {_without_faults(status)}.")


def _without_faults(status: RunStatus) -> str:
    error = status.error
    where = f" in {error.step!r}" if error and error.step else ""
    return f"with no fault, the run is {status.status}" + (
        f" ({error.type}{where}: {error.message})" if error else ""
    )


def _command() -> str:
    if test := os.environ.get("PYTEST_CURRENT_TEST"):
        # Its path is from pytest's root, which may be above the current folder.
        path, _, rest = test.rpartition(" (")[0].partition("::")
        files = (folder / path for folder in (Path.cwd(), *Path.cwd().parents))
        found = next((os.path.relpath(file) for file in files if file.is_file()), path)
        return shlex.join(["python", "-m", "pytest", f"{found}::{rest}"])
    return shlex.join(sys.orig_argv)


def _gaps(plans: list[Plan], plain: Trial, judge: ScenarioChecker) -> Iterator[str]:
    """`plans` has the proved saga's first, and then those of all others that ran."""
    status, own = plain.status, plans[0].saga
    steps = {(plan.saga, step.name): step for plan in plans for step in plan.steps}

    def named(keys: Iterable[tuple[str, str]]) -> str:
        names = [repr(step) if saga == own else f"{step!r} of {saga!r}" for saga, step in keys]
        more = [f"{len(names) - _MAX_NAMED:,} more"] if len(names) > _MAX_NAMED else []
        return ", ".join(names[:_MAX_NAMED] + more)

    if status.status != "completed":
        yield f"the way to completion: {_without_faults(status)}"
    if names := named(key for key in steps if key not in judge.reached):
        yield f"steps that no scenario reached: {names}"
    if names := named(key for key, step in steps.items() if step.remote and key in judge.reached):
        yield f"what outside agents do in {names}. Their results came from remote=, or were None"
    if judge.check is None:
        yield "whether the effects are right, and are undone. Give check="
    if waits := [str(wait) for wait, stayed in judge.waits.items() if not stayed]:
        yield f"going on in place from {', '.join(waits[:_MAX_NAMED])}"
    for repeat in list(judge.repeats.values())[:_MAX_NAMED]:
        yield f"an effect before a wait that repeats, which check accepts. {str(repeat).removesuffix('.')}"
    if unused := sorted({name for name, _ in judge.subject.script.signals} - judge.signalled):
        yield f"signals that no step waited for: {', '.join(map(repr, unused))}"
    if unused := sorted(judge.subject.script.results.keys() - {step for _, step in judge.reached}):
        yield f"results in remote= that no step asked for: {', '.join(map(repr, unused))}"
    if judge.astray:
        yield f"faults in {counted(judge.astray, 'scenario')} that went another way. Does reset() reset all?"
    yield "three faults at once; faults in hooks, fallbacks, when= and each=; timeouts; overlaps; views"
