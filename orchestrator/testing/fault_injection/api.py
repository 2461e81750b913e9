"""This module provides `prove`, which runs a saga on the real engine under one or two faults at a time."""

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

from orchestrator.app.orchestrator import Orchestrator
from orchestrator.async_wrappers import await_thread
from orchestrator.errors import InvalidInput, did_you_mean, short_repr
from orchestrator.limits import MAX_COUNT, MAX_POSITION, check_budget, check_int
from orchestrator.queries.run_status import RunStatus
from orchestrator.saga.entity import Key
from orchestrator.saga.saga import Saga
from orchestrator.testing.fault_injection import faults, result
from orchestrator.testing.fault_injection.approvers import Answers
from orchestrator.testing.fault_injection.external_parties import Signals, external_inputs_of
from orchestrator.testing.fault_injection.result import Proof
from orchestrator.testing.fault_injection.sandbox import open_sandbox
from orchestrator.testing.fault_injection.scenario_checker import ScenarioChecker, ScenarioResult
from orchestrator.testing.fault_injection.scenario_search import ScenarioFailed, ScenarioSearch
from orchestrator.testing.fault_injection.subject import subject_of

Check = Callable[[RunStatus], Any]


class _AsyncCaller(NamedTuple):
    """An `_AsyncCaller` holds the event loop and cancel flag of the code awaiting a fault-injection test."""

    loop: asyncio.AbstractEventLoop
    is_cancelled: threading.Event


_async_caller: ContextVar[_AsyncCaller | None] = ContextVar("awaiting", default=None)


class ProveOptions(TypedDict, total=False):
    """`ProveOptions` lists the options of a fault-injection test, which `aprove` passes to `prove`."""

    reset: Callable[[], Any] | None
    app: Orchestrator | None
    signals: Signals | None
    answers: Answers | None
    remote: Mapping[str, Any] | None
    key: Key | None
    rounds: int | None
    budget: Mapping[str, float] | int | None
    scenarios: int | None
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
    answers: Answers | None = None,
    remote: Mapping[str, Any] | None = None,
    key: Key | None = None,
    rounds: int | None = None,
    budget: Mapping[str, float] | int | None = None,
    scenarios: int | None = None,
    seed: int = 0,
    in_place: bool = True,
    replay: str | None = None,
) -> Proof:
    """Tests a saga by running it many times, each time with a different scenario of injected faults.

    It calls `reset()` before each scenario and `check(status)` after it, and raises `AssertionError` with the
    shortest scenario that fails. The test uses the deps, sagas and policies of `app`, which is switched to a
    temporary event log until the test ends. `signals` gives the payloads of signals by name, and `remote`
    gives the results of remote steps by name. `scenarios` is the maximum number of scenarios. If more are
    possible, a sample is drawn from `seed`. `replay` names a single scenario to run. `budget` is the run's
    budget, as in `app.start`, but a number in its place stands for `scenarios`.

    `answers` gives the answers to questions, by some words of each. A question that takes a yes or a no, and
    has no answer there, is tried with both. A question that has a timeout is also left to time out.

    `saga` may be a workflow, a graph, or an entity's handler, which is called for the entity `key`. A
    workflow that continues as new is cancelled after `rounds` rounds. By default it may have 25, and gets
    only 3 if it has not ended by then without a fault.

    After each wait or call of a step, the function runs again from its first line with the clock moved on.
    With `in_place`, it is also resumed at the line where it waited, and the two outcomes are compared. A
    workflow's own function must not read the real clock or draw random values.
    """
    __tracebackhide__ = True
    if inspect.isgeneratorfunction(check) or not all(
        each is None or callable(each) for each in (check, reset)
    ):
        raise InvalidInput("check must be a function of a run's status, and reset a function of nothing.")
    if not isinstance(app, Orchestrator | None):
        raise InvalidInput(f"app must be an Orchestrator, not {short_repr(app)}.")
    if isinstance(budget, int | float) and scenarios is None:
        budget, scenarios = None, check_int(budget, "budget", 1, MAX_COUNT)
    scenarios = None if scenarios is None else check_int(scenarios, "scenarios", 1, MAX_COUNT)
    rounds = None if rounds is None else check_int(rounds, "rounds", 1, MAX_COUNT)
    seed = check_int(seed, "seed", 0, MAX_POSITION)
    caller = _async_caller.get()
    with open_sandbox(app, caller.loop if caller else None) as sandbox:
        if caller:
            sandbox.is_cancelled = caller.is_cancelled.is_set
        runtime = sandbox.app._runtime
        external_inputs = external_inputs_of(signals, answers, remote, runtime.max_value_bytes)
        subject = subject_of(runtime.registry, saga, input, key, external_inputs, check_budget(budget))
        new_checker = partial(ScenarioChecker, sandbox, subject, check, reset, in_place, rounds)
        try:
            outcome = _run_replay(new_checker(), subject.program.graph.plan.saga, replay)
            proof = (
                result.replay_proof(outcome, seed) if outcome else _run_all(new_checker(), scenarios, seed)
            )
        except ScenarioFailed as failure:
            failed = failure.result
        else:
            print(proof)
            return proof
    raise AssertionError(result.failure_message(failed)) from failed.error


async def aprove(
    saga: Saga | str, input: Any = None, *, check: Check | None = None, **options: Unpack[ProveOptions]
) -> Proof:
    """Tests a saga under injected faults as `prove` does, without blocking the event loop.

    Async steps, and an async `check`, `reset` or lifespan, run on the caller's event loop.
    """
    __tracebackhide__ = True
    caller, pool = _AsyncCaller(asyncio.get_running_loop(), threading.Event()), ThreadPoolExecutor(1)
    # The pool's thread is new, so no other code sees this context variable.
    pool.submit(_async_caller.set, caller)
    try:
        return await await_thread(
            pool.submit(prove, saga, input, check=check, **options), caller.is_cancelled.set
        )
    finally:
        pool.shutdown(wait=False)


def _run_all(checker: ScenarioChecker, scenarios: int | None, seed: int) -> Proof:
    """Runs the saga under each fault scenario that the search chooses, and returns a report if all pass."""
    __tracebackhide__ = True
    registry, search = checker.sandbox.app._runtime.registry, ScenarioSearch(checker, seed)
    baseline = search.explore(scenarios)
    if baseline.has_crashed:
        warnings.warn(result.crash_warning(baseline.status), stacklevel=3)
    others = sorted({other for other, _ in checker.reached} - {baseline.status.saga})
    programs = [checker.subject.program, *filter(None, map(registry.latest, others))]
    return result.passed_proof(programs, baseline, checker, search, seed)


def _run_replay(checker: ScenarioChecker, saga: str, replay: str | None) -> ScenarioResult | None:
    """Runs the one fault scenario that `replay` or `ORCHESTRATOR_REPLAY` names, or else returns None.

    Every call of `prove` in the process sees the environment variable. So its scenario applies only to a test
    of the same saga that reaches all of the scenario's faults, and other tests run in full.
    """
    __tracebackhide__ = True
    if replay is None and not os.environ.get(result.REPLAY_VARIABLE):
        return None
    scenario = faults.parse_scenario(os.environ[result.REPLAY_VARIABLE] if replay is None else replay, saga)
    if scenario is None:
        if replay is None:
            return None
        raise InvalidInput(f"The scenario {replay!r} is not of saga {saga!r}.")
    outcome = checker.check_scenario(scenario)
    for fault in (each for each in scenario if each not in outcome.injected):
        if replay is None:
            return None
        hint = did_you_mean(
            fault.site, {opportunity.site for opportunity in outcome.opportunities} - {fault.site}
        )
        raise InvalidInput(f"The run never came to {' '.join(fault)!r}, so that was not replayed.{hint}")
    if outcome.problem:
        raise ScenarioFailed(outcome)
    return outcome
