"""An outside agent. It claims remote steps and lone tasks, over a network that loses and doubles reports."""

import json
from contextlib import suppress
from functools import partial

from orchestrator import LeaseLost, StoreError
from tests.simulator.actors.steps import duration_of, fate_of, result_of

LEASE_S = 0.8
# The lanes without code are the agents'.
_READY = """
    SELECT DISTINCT lane FROM orchestrator_tasks
    WHERE phase = 'ready' AND json_array_length(lane) < 3 ORDER BY 1
"""


class Agent:
    def __init__(self, world, process):
        self._world, self._process = world, process

    def work(self):
        """It asks only when something is ready, as a long poll would: a claim in vain is a whole commit."""
        world = self._world
        while True:
            world.scheduler.park(0.1 + 0.1 * world.random.random())
            if lanes := world.disk.query(_READY):
                queue = json.loads(world.random.choice(lanes)[0])[0]
                with suppress(StoreError):
                    claim = self._process.app.claim(
                        queue, worker=self._process.name, lease=LEASE_S, tags=["gpu"]
                    )
                    if claim is not None:
                        self._take(claim)

    def _take(self, claim):
        world = self._world
        if world.faults.are_on and world.chance(0.1):
            with suppress(LeaseLost):
                claim.release()
            return
        execution = self._begin(claim)
        step = next(
            step
            for saga in world.scenario["sagas"]
            for step in saga["steps"]
            if (saga["name"], step["name"]) == (claim.saga, claim.step) and step["remote"]
        )
        action = (claim.compensation and step["undo"]) or step
        fate = fate_of(world, action)
        for _ in range(2):
            world.faults.linger("in a step", duration_of(world, action, fate) / 2)
            if world.chance(0.3):
                with world.call("heartbeat", run=claim.run_id, fence=claim.fence):
                    claim.heartbeat()
        execution.ended = world.disk.position
        if fate in ("error", "permanent"):
            execution.outcome = fate
            report = partial(claim.fail, "The agent could not.", permanent=fate == "permanent")
        else:
            execution.outcome = "returned"
            execution.value = None if claim.compensation else result_of(step, claim.fence)
            report = partial(claim.complete, execution.value)
        for delay_s in world.faults.deliveries("report"):
            # The calm must not end while this is on its way, since it may give a run more to do.
            world.faults.quiet_from = max(world.faults.quiet_from, world.scheduler.now + delay_s + 0.01)
            world.scheduler.spawn(self._process, partial(self._report, execution, report), delay_s)

    def _begin(self, claim):
        execution = self._world.execution(
            run=claim.run_id,
            step=claim.step,
            role="undo" if claim.compensation else "do",
            fence=claim.fence,
            attempt=claim.attempt,
            key=claim.idempotency_key,
            worker=self._process.name,
            version=None,
            item=claim.item,
        )
        if claim.compensation:
            execution.subject, execution.forward_key = claim.result, claim.forward_key
        else:
            execution.inputs = claim.results
        return execution

    def _report(self, execution, report):
        with self._world.call("report", run=execution.run, fence=execution.fence) as call:
            execution.reports.append(call)
            report()
