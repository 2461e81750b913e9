"""This module loads a thread for one invocation of a graph in a run, and saves what the invocation changed.

The graph runs on a copy in memory. Every pass starts from the same version of the thread, so it takes the
same path. The changes are saved by a step, so undoing the run also takes them out of the thread.
"""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any
from uuid import uuid4

from langchain_core.runnables import RunnableConfig
from langgraph.channels import DeltaChannel
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.base.id import uuid6
from langgraph.pregel import Pregel

from orchestrator import Context, step
from orchestrator.coordination.facts.api import Facts
from orchestrator.coordination.requester import Requester
from orchestrator.integrations.langgraph.checkpointer import MemorySaver, as_saved
from orchestrator.integrations.langgraph.graph_copies import Graph, changed_copy
from orchestrator.integrations.langgraph.threads import KEY_PREFIX, Body, Saved, Thread
from orchestrator.integrations.langgraph.values import encode
from orchestrator.integrations.recording import arecord, record
from orchestrator.limits import check_name
from orchestrator.worker.context.context import AttemptContext
from orchestrator.worker.context.control_flow_exceptions import validating


@step(name="save_langgraph_thread")
def save_thread(ctx: Context, thread_id: str, turn: str) -> None:
    edit = {"op": "keep", "turn": turn, "id": str(uuid6()), "time": datetime.now(UTC).isoformat()}
    ctx.facts.update(KEY_PREFIX + thread_id, lambda _: edit, name="keep")


@save_thread.compensate
def undo_turn(ctx: Context, result: None, thread_id: str, turn: str) -> None:
    ctx.facts.update(KEY_PREFIX + thread_id, lambda _: {"op": "undo", "turn": turn}, name="undo")


class Turn:
    """A `Turn` is one use of a graph in a run. `identity` tells it apart from the concurrent ones.

    After `begin`, `id` is unique and the same in every pass, and `graph` and `config` use the thread's copy.
    """

    def __init__(self, ctx: AttemptContext, graph: Graph, config: RunnableConfig, identity: Any) -> None:
        self._ctx, self._original = ctx, graph
        given = config.get("configurable", {})
        self._thread_id = None if given.get("thread_id") is None else str(given["thread_id"])
        if self._thread_id is not None:
            with validating():
                check_name(KEY_PREFIX + self._thread_id, "The key of a thread_id")
        self._identity = [self._thread_id, identity]
        self._is_fork = bool(given.get("checkpoint_id"))
        self._began = Thread()
        self.id, self.graph, self.config = "", graph, config

    @property
    def latest_config(self) -> RunnableConfig:
        """The config that addresses the thread's latest checkpoint."""
        given = self.config["configurable"]
        return {
            **self.config,
            "configurable": {name: given[name] for name in given.keys() - {"checkpoint_id"}},
        }

    def begin(self) -> None:
        found = record(self._ctx, f"graph {self._original.name}", self._identity, self._find_thread)
        self._load(**found)

    async def abegin(self) -> None:
        find = partial(asyncio.to_thread, self._find_thread)
        found = await arecord(self._ctx, f"graph {self._original.name}", self._identity, find)
        if found["version"]:
            await asyncio.to_thread(self._load, **found)
        else:
            self._load(**found)

    def save(self) -> None:
        if self._thread_id is not None:
            turn = record(self._ctx, f"thread of {self._original.name}", self.id, self._stage)
            self._ctx._step_calls.call(save_thread, (self._thread_id, turn), {})

    async def asave(self) -> None:
        if self._thread_id is not None:
            stage = partial(asyncio.to_thread, self._stage)
            turn = await arecord(self._ctx, f"thread of {self._original.name}", self.id, stage)
            await self._ctx._step_calls.acall(save_thread, (self._thread_id, turn), {})

    @property
    def _facts(self) -> Facts:
        """The facts, without the record that `ctx.facts` would keep of each edit that it reads."""
        services = self._ctx._state.services
        config = services.config
        types, max_bytes = config.fact_types, config.max_value_bytes
        return Facts(Requester(lambda: config.engine, services.worker_name, types, max_bytes))

    def _find_thread(self) -> dict[str, Any]:
        version = 0
        if self._thread_id is not None:
            version = self._facts.get(KEY_PREFIX + self._thread_id).version or self._import(self._thread_id)
        return {"id": uuid4().hex, "version": version}

    def _import(self, thread_id: str) -> int:
        """Copies a thread from the graph's own checkpointer, if that has it, and returns the version."""
        thread, saver = Thread(), self._original.checkpointer
        config: RunnableConfig = {"configurable": {"thread_id": thread_id}}
        if isinstance(saver, BaseCheckpointSaver) and (found := saver.get_tuple(config)):
            saved = _with_whole_values(
                self._original, config, as_saved(found.checkpoint, {**found.metadata}, None)
            )
            metadata = {name: each for name, each in saved.metadata.items() if name in ("source", "step")}
            saved = replace(saved, body=_with_numbered_versions(saved.body), metadata=metadata)
            thread.append(
                self._facts, thread_id, lambda now: None if now.version else now.put_edit("", saved)
            )
        return thread.version

    def _load(self, id: str, version: int) -> None:
        thread_id = id if self._thread_id is None else self._thread_id
        if version:
            self._began.catch_up(self._facts, thread_id, version)
        self._saver = MemorySaver(thread_id, self._began.copy())
        self.id, self.graph = id, changed_copy(self._original, checkpointer=self._saver)
        given = self.config.get("configurable", {})
        self.config = {**self.config, "configurable": {**given, "thread_id": thread_id}}

    def _stage(self) -> str:
        assert self._thread_id is not None
        thread = self._saver.thread
        subgraphs = dict(self.graph.get_subgraphs(recurse=True))
        ends: dict[str, tuple[Body | None, Saved]] = {}
        # Only a subgraph that keeps its state between calls has a namespace without a task's id.
        for namespace, graph in {"": self.graph, **subgraphs}.items():
            saved = thread.latest(namespace)
            if saved is not None and saved is not self._began.latest(namespace):
                config: RunnableConfig = {
                    "configurable": {"thread_id": self._thread_id, "checkpoint_ns": namespace}
                }
                began = None if self._is_fork else self._began.latest_body(namespace)
                ends[namespace] = began, _with_whole_values(self.graph, config, saved, graph)
        # An earlier pass may have staged the turn too, and died before it recorded that.
        turn = uuid4().hex
        self._began.copy().append(self._facts, self._thread_id, lambda now: now.stage_edit(turn, ends))
        return turn


def _with_numbered_versions(body: Body) -> Body:
    """Replaces the versions of another checkpointer, which may be texts, with numbers in the same order."""
    versions, seen = body["channel_versions"], body["versions_seen"]
    in_order = sorted({version for each in (versions, *seen.values()) for version in each.values()})
    numbers = {version: number for number, version in enumerate(in_order, 1)}

    def numbered(each: dict[str, Any]) -> dict[str, int]:
        return {channel: numbers[version] for channel, version in each.items()}

    seen = {node: numbered(each) for node, each in seen.items()}
    return body | {"channel_versions": numbered(versions), "versions_seen": seen}


def _with_whole_values(root: Graph, config: RunnableConfig, saved: Saved, subgraph: object = None) -> Saved:
    """Gives a checkpoint the values of its `DeltaChannel`s, which would otherwise need its ancestors."""
    channels = subgraph.channels if isinstance(subgraph, Pregel) else root.channels
    if not (names := [name for name, channel in channels.items() if isinstance(channel, DeltaChannel)]):
        return saved
    state = root.get_state(config).values
    whole = encode({name: state[name] for name in names if name in state}, "The graph's state")
    metadata = {
        name: each for name, each in saved.metadata.items() if name != "counters_since_delta_snapshot"
    }
    values = saved.body["channel_values"] | whole
    return replace(saved, body=saved.body | {"channel_values": values}, metadata=metadata)
