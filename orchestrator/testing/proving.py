"""`prove`: a saga's real steps on the real engine, under every single fault and many pairs."""

import asyncio
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypedDict, Unpack

from orchestrator.app.orchestrator import Orchestrator
from orchestrator.errors import InvalidInput, nearest
from orchestrator.limits import MAX_COUNT, MAX_POSITION, check_int
from orchestrator.projections.status import RunStatus
from orchestrator.saga.saga import Saga
from orchestrator.testing import faults, proof
from orchestrator.testing.exploring import Explorer, Failed
from orchestrator.testing.judging import Judge, Trial
from orchestrator.testing.outsiders import Signals, script_of
from orchestrator.testing.playing import Subject
from orchestrator.testing.proof import Proof
from orchestrator.testing.stage import staged

Check = Callable[[RunStatus], Any]


class Options(TypedDict, total=False):
    reset: Callable[[], Any] | None
    app: Orchestrator | None
    signals: Signals | None
    remote: Mapping[str, Any] | None
    budget: int | None
    seed: int
    stragglers: bool
    replay: str | None


def prove(
    saga: Saga | str,
    input: Any = None,
    *,
    check: Check,
    reset: Callable[[], Any] | None = None,
    app: Orchestrator | None = None,
    signals: Signals | None = None,
    remote: Mapping[str, Any] | None = None,
    budget: int | None = None,
    seed: int = 0,
    stragglers: bool = False,
    replay: str | None = None,
) -> Proof:
    """Run the saga under injected faults, with `reset()` before each scenario and `check(status)` after it.

    Raises `AssertionError` with the shortest scenario that fails. `app` lends its deps, sagas and policies,
    and is on a throwaway log meanwhile. `signals` and `remote` have payloads and agents' results by name.
    `budget` is the most scenarios, which are sampled from `seed` beyond that. `replay` tries only one.
    """
    __tracebackhide__ = True
    return _prove(None, saga, input, check, reset, app, signals, remote, budget, seed, stragglers, replay)


async def aprove(saga: Saga | str, input: Any = None, *, check: Check, **options: Unpack[Options]) -> Proof:
    """Async steps, and an async `check`, `reset` or lifespan, run on the caller's event loop."""
    __tracebackhide__ = True
    return await asyncio.to_thread(partial(_prove, asyncio.get_running_loop(), saga, input, check, **options))


def _prove(
    loop: asyncio.AbstractEventLoop | None,
    saga: Saga | str,
    input: Any,
    check: Check,
    reset: Callable[[], Any] | None = None,
    app: Orchestrator | None = None,
    signals: Signals | None = None,
    remote: Mapping[str, Any] | None = None,
    budget: int | None = None,
    seed: int = 0,
    stragglers: bool = False,
    replay: str | None = None,
) -> Proof:
    __tracebackhide__ = True
    if not callable(check) or not (reset is None or callable(reset)):
        raise InvalidInput("check must be a function of a run's status, and reset a function of nothing.")
    if not isinstance(app, Orchestrator | None):
        raise InvalidInput(f"app must be an Orchestrator, not {app!r}.")
    budget = None if budget is None else check_int(budget, "budget", 1, MAX_COUNT)
    seed = check_int(seed, "seed", 0, MAX_POSITION)
    with staged(app, loop) as stage:
        runtime = stage.app._runtime
        name = runtime.registry.find(saga).graph.plan.saga
        script = script_of(signals, remote, runtime.max_value_bytes)
        judge = Judge(stage, Subject(saga, input, script, stragglers), check, reset)
        try:
            if (scenario := _to_replay(replay, name)) is not None:
                found = proof.replayed(_replay(judge, scenario), seed)
            else:
                plain = (explorer := Explorer(judge, seed)).explore(budget)
                others = sorted({other for other, _ in judge.reached} - {name})
                programs = [runtime.registry.find(saga), *map(runtime.registry.latest, others)]
                plans = [program.graph.plan for program in programs if program]
                found = proof.passed(plans, plain, judge, explorer, seed)
        except Failed as failure:
            trial = failure.trial
        else:
            print(found)
            return found
    raise AssertionError(proof.failed(trial)) from trial.error


def _to_replay(given: str | None, saga: str) -> faults.Scenario | None:
    """The environment's is for whichever proof is of its saga."""
    if given is None:
        text = os.environ.get(proof.REPLAY, "").strip()
        return faults.read(text, saga) if text else None
    if (scenario := faults.read(given, saga)) is None:
        raise InvalidInput(f"The scenario {given!r} is not of saga {saga!r}.")
    return scenario


def _replay(judge: Judge, scenario: faults.Scenario) -> Trial:
    trial = judge.try_out(scenario)
    for fault in scenario:
        if fault not in trial.struck:
            hint = nearest(fault.site, {opening.site for opening in trial.openings} - {fault.site})
            raise InvalidInput(f"The run never came to {' '.join(fault)!r}, so that was not replayed.{hint}")
    if trial.complaint:
        raise Failed(trial)
    return trial
