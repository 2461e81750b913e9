"""`prove`: a saga's real steps on the real engine, under every single fault and many pairs."""

import asyncio
import inspect
import os
import threading
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, TypedDict, Unpack

from orchestrator.aio import await_thread
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.errors import InvalidInput, nearest, shown
from orchestrator.limits import MAX_COUNT, MAX_POSITION, check_int
from orchestrator.queries.run_status import RunStatus
from orchestrator.saga.saga import Saga
from orchestrator.testing.proof import faults, result
from orchestrator.testing.proof.checks import ScenarioChecker, Trial
from orchestrator.testing.proof.result import Proof
from orchestrator.testing.proof.sandbox import staged
from orchestrator.testing.proof.scenario import Signals, Subject, script_of
from orchestrator.testing.proof.scenario_search import Explorer, ScenarioFailed

Check = Callable[[RunStatus], Any]


class _AsyncCaller(NamedTuple):
    loop: asyncio.AbstractEventLoop
    has_left: threading.Event


_awaiting: ContextVar[_AsyncCaller | None] = ContextVar("awaiting", default=None)


class Options(TypedDict, total=False):
    reset: Callable[[], Any] | None
    app: Orchestrator | None
    signals: Signals | None
    remote: Mapping[str, Any] | None
    budget: int | None
    seed: int
    in_place: bool
    replay: str | None


def prove(
    saga: Saga | str,
    input: Any = None,
    *,
    check: Check | None = None,
    reset: Callable[[], Any] | None = None,
    app: Orchestrator | None = None,
    signals: Signals | None = None,
    remote: Mapping[str, Any] | None = None,
    budget: int | None = None,
    seed: int = 0,
    in_place: bool = True,
    replay: str | None = None,
) -> Proof:
    """Run the saga under injected faults, with `reset()` before each scenario and `check(status)` after it.

    Raises `AssertionError` with the shortest scenario that fails. `app` lends its deps, sagas and policies,
    and is on a throwaway log meanwhile. `signals` and `remote` have payloads and agents' results by name.
    `budget` is the most scenarios, which are sampled from `seed` beyond that. `replay` tries only one.
    Each wait is entered again with time moved on, and with `in_place` also resumed where it is.
    """
    __tracebackhide__ = True
    if inspect.isgeneratorfunction(check) or not all(
        each is None or callable(each) for each in (check, reset)
    ):
        raise InvalidInput("check must be a function of a run's status, and reset a function of nothing.")
    if not isinstance(app, Orchestrator | None):
        raise InvalidInput(f"app must be an Orchestrator, not {shown(app)}.")
    budget = None if budget is None else check_int(budget, "budget", 1, MAX_COUNT)
    seed = check_int(seed, "seed", 0, MAX_POSITION)
    caller = _awaiting.get()
    with staged(app, caller.loop if caller else None) as stage:
        if caller:
            stage.is_called_off = caller.has_left.is_set
        runtime = stage.app._runtime
        name = runtime.registry.find(saga).graph.plan.saga
        subject = Subject(saga, input, script_of(signals, remote, runtime.max_value_bytes))
        new_judge = partial(ScenarioChecker, stage, subject, check, reset, in_place)
        try:
            trial = _replayed(new_judge(), name, replay)
            found = result.replayed(trial, seed) if trial else _explored(new_judge(), budget, seed)
        except ScenarioFailed as failure:
            failed = failure.trial
        else:
            print(found)
            return found
    raise AssertionError(result.failed(failed)) from failed.error


async def aprove(
    saga: Saga | str, input: Any = None, *, check: Check | None = None, **options: Unpack[Options]
) -> Proof:
    """Async steps, and an async `check`, `reset` or lifespan, run on the caller's event loop."""
    __tracebackhide__ = True
    caller, pool = _AsyncCaller(asyncio.get_running_loop(), threading.Event()), ThreadPoolExecutor(1)
    # The pool's thread is new, so nothing else sees this.
    pool.submit(_awaiting.set, caller)
    try:
        return await await_thread(
            pool.submit(prove, saga, input, check=check, **options), caller.has_left.set
        )
    finally:
        pool.shutdown(wait=False)


def _explored(judge: ScenarioChecker, budget: int | None, seed: int) -> Proof:
    __tracebackhide__ = True
    registry, explorer = judge.stage.app._runtime.registry, Explorer(judge, seed)
    plain = explorer.explore(budget)
    if plain.has_crashed:
        warnings.warn(result.crashed(plain.status), stacklevel=3)
    others = sorted({other for other, _ in judge.reached} - {plain.status.saga})
    programs = [registry.find(judge.subject.saga), *map(registry.latest, others)]
    return result.passed([each.graph.plan for each in programs if each], plain, judge, explorer, seed)


def _replayed(judge: ScenarioChecker, saga: str, given: str | None) -> Trial | None:
    """The environment's scenario is for whichever proof comes to its faults. The others run whole."""
    __tracebackhide__ = True
    if given is None and not os.environ.get(result.REPLAY):
        return None
    scenario = faults.read(os.environ[result.REPLAY] if given is None else given, saga)
    if scenario is None:
        if given is None:
            return None
        raise InvalidInput(f"The scenario {given!r} is not of saga {saga!r}.")
    trial = judge.try_out(scenario)
    for fault in (each for each in scenario if each not in trial.struck):
        if given is None:
            return None
        hint = nearest(fault.site, {opening.site for opening in trial.openings} - {fault.site})
        raise InvalidInput(f"The run never came to {' '.join(fault)!r}, so that was not replayed.{hint}")
    if trial.complaint:
        raise ScenarioFailed(trial)
    return trial
