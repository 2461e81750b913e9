"""All that one simulation shares, and its record of what happened outside the log."""

import logging
import random
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace

from orchestrator import OrchestratorError
from tests.simulator.environment.disk import Disk
from tests.simulator.environment.faults import Faults
from tests.simulator.environment.scheduler import Process, Scheduler

# 2030-01-01, just before a whole minute, so that a schedule soon fires.
_BEGINNING_US = 1_893_456_059_300_000
# A schedule whose saga this worker lacks, and a view whose commit has met a fault.
_FORESEEN = ("waits for another worker", "The commit failed", "The connection was lost")


class World:
    def __init__(self, scenario, folder):
        seed = scenario["seed"]
        self.scenario, self.folder = scenario, folder
        self.random = random.Random(f"cast {seed}")
        self.scheduler = Scheduler(random.Random(f"scheduler {seed}"), _BEGINNING_US)
        self.disk = Disk(self.scheduler)
        self.reached = Counter()
        self.faults = Faults(self)
        self.scheduler.delay_of_thread = self.faults.delay_of_thread
        self.on_crash = self.loops = None
        self.processes, self.executions, self.calls = [], [], []
        # The positions that a follower of the log was given, in order.
        self.followed = []

    def chance(self, share):
        return self.random.random() < share

    def has(self, feature):
        return feature in self.scenario["features"]

    def budget_of(self, saga):
        return next(each["budget"] for each in self.scenario["sagas"] if each["name"] == saga)

    def new_process(self, name, kind):
        process = Process(len(self.processes), name, kind, self.scheduler.now)
        process.has_given_up_results = False
        self.processes.append(process)
        return process

    def execution(self, **known):
        """User code has begun under a claim. `outcome` stays None if its process dies first."""
        scheduler = self.scheduler
        execution = SimpleNamespace(process=scheduler.process, outcome=None, error=None, value=None, **known)
        vars(execution).update(got={}, made={}, reads={}, caught={}, calls=[], reports=[], way=None, waits=0)
        vars(execution).update(chunks=[], spendings=[], answers=[])
        self.executions.append(execution)
        return execution

    @contextmanager
    def call(self, kind, **known):
        """A client's call, with the log's position on either side. An engine's error is its `outcome`."""
        scheduler = self.scheduler
        call = SimpleNamespace(kind=kind, outcome=None, current=None, answer=None, ended=None, **known)
        call.began, call.began_at, call.began_us = self.disk.position, scheduler.now, scheduler.now_us()
        call.process = scheduler.process
        self.calls.append(call)
        try:
            yield call
            call.outcome = "ok"
        except OrchestratorError as error:
            call.outcome, call.message = type(error).__name__, str(error)
            call.current = getattr(getattr(error, "current", None), "version", None)
        call.ended, call.ended_at, call.ended_us = self.disk.position, scheduler.now, scheduler.now_us()
        self.reached[f"{kind}: {call.outcome}"] += 1

    def complain(self, record):
        """Of the engine's own log records. Nothing in a simulation is damaged, so an error is a fault."""
        process, message = self.scheduler.process, record.getMessage()
        if "could not record a late result" in message:
            process.has_given_up_results = True
        elif record.levelno >= logging.ERROR and not any(each in message for each in _FORESEEN):
            self.scheduler.mishaps.append(f"{process.name} logged: {message}")
