"""The real engine on SQLite, in the form that Pydantic AI's `DurableEngineSuite` drives.

The database is copied after each recorded call. Such a copy is what a killed worker would have left, so a
recovery opens one with a new `Orchestrator`, lets the dead worker's lease expire, and runs what is due.
"""

import asyncio
import shutil
import sqlite3
from contextlib import AsyncExitStack, closing
from itertools import count
from unittest import mock

from pydantic_ai.durable_exec.conformance import EngineRun

from orchestrator import Orchestrator, workflow
from orchestrator.integrations import recording
from orchestrator.integrations.pydantic_ai import SagaDurability
from orchestrator.testing import advance

PAST_THE_LEASE_S = 3_600


class Engine:
    name = "saga-orchestrator"

    def __init__(self, folder):
        self._folder, self._numbers = folder, count()
        # For each run, its workflow and the copies of its database, by how many recorded calls they hold.
        self._runs = {}
        self._output = None

    def durability(self):
        return SagaDurability()

    async def run(self, agent, prompt):
        return await asyncio.to_thread(self._run, agent, prompt)

    async def recover(self, run, *, after=None):
        return await asyncio.to_thread(self._recover, run.id, len(run.units) if after is None else after)

    def _run(self, agent, prompt):
        @workflow
        async def converse(ctx):
            try:
                self._output = (await agent.run(prompt)).output
            except Exception as error:
                self._output = error

        path, copies, record, storing = self._new_path(), {}, recording.arecord, asyncio.Lock()

        def take_copy():
            copy = self._new_path()
            with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(copy)) as target:
                source.backup(target)
                [(calls,)] = target.execute(
                    "SELECT count(*) FROM orchestrator_events WHERE type = ?", ["Checkpointed"]
                )
            copies.setdefault(calls, copy)

        async def record_and_copy(ctx, label, identity, call):
            async def call_and_queue():
                value = await call()
                # Concurrent calls are stored one at a time, so that there is a copy for each.
                await turn.enter_async_context(storing)
                return value

            async with AsyncExitStack() as turn:
                value = await record(ctx, label, identity, call_and_queue)
                take_copy()
            return value

        with (
            Orchestrator(path, sagas=[converse]) as app,
            mock.patch.object(recording, "arecord", record_and_copy),
        ):
            run = app.start(converse)
            self._runs[run.id] = converse, copies
            take_copy()
            app.drain()
            return self._outcome(run)

    def _recover(self, run_id, kept):
        converse, copies = self._runs[run_id]
        with Orchestrator(shutil.copy(copies[kept], self._new_path()), sagas=[converse]) as app:
            run = app.get(run_id)
            assert (len(recorded_calls(run)), run.status().status) == (kept, "running")
            advance(app, PAST_THE_LEASE_S)
            return self._outcome(run)

    def _outcome(self, run):
        assert run.status().status == "completed", run.status()
        output, self._output = self._output, None
        return EngineRun(run.id, output, recorded_calls(run))

    def _new_path(self):
        return str(self._folder / f"engine-{next(self._numbers)}.db")


def recorded_calls(run):
    return [event.data["name"] for event in run.events() if event.type == "Checkpointed"]
