"""Services for the sagas that are proved, and what a test does with a proof's failure."""

import re
import shlex

import pytest

from orchestrator import Saga
from orchestrator.testing import prove


class World:
    """It holds things by key. A run that completes must hold `expected`, and any other nothing."""

    def __init__(self, expected):
        self.held = {}
        self.expected = sorted(expected)
        self.statuses = []

    def reset(self):
        self.held.clear()

    def check(self, status):
        self.statuses.append(status)
        assert sorted(self.held.values()) == (self.expected if status.status == "completed" else [])

    def take(self, ctx):
        self.held[ctx.idempotency_key] = ctx.step
        return ctx.idempotency_key

    def give_back(self, ctx, result):
        self.held.pop(ctx.forward_key, None)

    def sound_step(self, saga, name, **options):
        step = saga.step(self.take, name=name, **options)
        step.compensate(self.give_back)
        return step

    def saga(self, names, name="shop", **options):
        saga = Saga(name)
        for each in names:
            self.sound_step(saga, each, **options)
        return saga

    def prove(self, saga, input=None, **options):
        return prove(saga, input, **{"check": self.check, "reset": self.reset} | options)

    def failure(self, saga, **options):
        """The message, once its last line is seen to replay the same."""
        with pytest.raises(AssertionError) as first:
            self.prove(saga, **options)
        with pytest.raises(AssertionError) as again:
            self.prove(saga, **options, replay=scenario_in(str(first.value)))
        assert faults_in(str(again.value)) == faults_in(str(first.value))
        return str(first.value)


def scenario_in(message):
    return shlex.split(message.splitlines()[-1])[1].removeprefix("ORCHESTRATOR_REPLAY=")


def faults_in(message):
    return re.findall(r"^  \d\. (.*)", message, re.MULTILINE)
