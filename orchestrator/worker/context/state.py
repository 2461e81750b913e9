"""This module holds the state of one attempt, shared by the step's `ctx` and the code that runs the step."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.events.types import Emission
from orchestrator.rules.waits import BeginWait
from orchestrator.saga.compiler import Program
from orchestrator.scheduling.claim import ClaimedTask
from orchestrator.worker.config import WorkerServices
from orchestrator.worker.thread_leaks import StartedThread


@dataclass(slots=True, eq=False)
class AttemptState:
    """An `AttemptState` holds an attempt's claim, and what the attempt has to report when it ends."""

    services: WorkerServices
    claim: ClaimedTask
    program: Program
    # The task is a workflow's function, and not a step.
    is_workflow: bool = False
    # The decoded item, for a step with `each=`.
    item: Any = None
    # The run is being undone, or the claim is lost.
    cancelled: bool = False
    # The attempt has reported its outcome. A task or thread that it left running is now outside any step.
    has_reported: bool = False

    # The asyncio task or thread that runs the step's function.
    main_flow: object = None
    # The exception that was already being handled when the step began, and so is not the step's own.
    outer_error: BaseException | None = None
    # The asyncio tasks of the awaited `ctx` calls that have not finished.
    in_flight: set[asyncio.Task[Any]] = field(default_factory=set)
    # The threads that the step has started.
    threads: list[StartedThread] = field(default_factory=list)

    # The wait that ends this pass, once there is one, and whether the worker has committed that wait already.
    wait: BeginWait | None = None
    is_wait_recorded: bool = False
    # Once a workflow has called `continue_as_new`: a list of its one next input, as JSON.
    next_input: Sequence[Any] = ()
    # An error that fails this pass even if the step catches it.
    fatal_error: BaseException | None = None
    # The user's events, which are committed with the result.
    emitted: list[Emission] = field(default_factory=list)
    # The versions of the facts that the result depends on.
    expected_versions: dict[str, int] | None = None
    # The values of the checkpoints that could not be stored because the claim was lost, by name.
    refused_checkpoints: dict[str, Any] = field(default_factory=dict)
