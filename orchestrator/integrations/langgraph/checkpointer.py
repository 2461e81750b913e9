"""This module implements LangGraph's checkpointer interface on the threads that the event log holds."""

import asyncio
import builtins
import threading
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
    get_checkpoint_id,
    get_serializable_checkpoint_metadata,
    writes_sort_key,
)

from orchestrator.credential_masking import is_secret_name
from orchestrator.errors import InvalidInput, short_repr
from orchestrator.integrations.langgraph.threads import KEY_PREFIX, Edit, Place, Saved, Thread
from orchestrator.integrations.langgraph.values import decode, encode
from orchestrator.limits import check_choice

if TYPE_CHECKING:
    from orchestrator import Orchestrator

P = ParamSpec("P")
T = TypeVar("T")

_CACHED_THREADS = 64
_PAGE = 100


class ThreadSaver(BaseCheckpointSaver[int]):
    """A `ThreadSaver` turns LangGraph's calls into edits of threads. A subclass says where those are kept."""

    def _read(self, thread_id: str) -> Thread:
        raise NotImplementedError

    def _append(self, thread_id: str, make: Callable[[Thread], Edit | None]) -> None:
        raise NotImplementedError

    def _thread_ids(self) -> Iterator[str]:
        raise NotImplementedError

    async def _await(self, method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        raise NotImplementedError

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        thread_id, namespace = _address(config)
        thread, id = self._read(thread_id), get_checkpoint_id(config)
        saved = thread.checkpoints.get((namespace, id)) if id else thread.latest(namespace)
        return None if saved is None else _as_tuple(thread, thread_id, namespace, saved)

    def list(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> Iterator[CheckpointTuple]:
        given = config["configurable"] if config else {}
        only_namespace, only_id = given.get("checkpoint_ns"), given.get("checkpoint_id")
        before_id = get_checkpoint_id(before) if before else None

        def matches() -> Iterator[CheckpointTuple]:
            for thread_id in [_address(config)[0]] if config else self._thread_ids():
                thread = self._read(thread_id)
                for namespace, id in sorted(thread.checkpoints, key=lambda place: place[1], reverse=True):
                    saved = thread.checkpoints[namespace, id]
                    metadata = decode(saved.metadata)
                    if (
                        only_namespace in (None, namespace)
                        and (not only_id or id == only_id)
                        and (not before_id or id < before_id)
                        and all(metadata.get(name) == value for name, value in (filter or {}).items())
                    ):
                        yield _as_tuple(thread, thread_id, namespace, saved)

        return islice(matches(), None if limit is None else max(limit, 0))

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        thread_id, namespace = _address(config)
        # LangGraph copies the config's text values to the metadata, and those may include an API key.
        public = {
            name: value
            for name, value in get_serializable_checkpoint_metadata(config, metadata).items()
            if name in metadata or not is_secret_name(name)
        }
        saved = as_saved(checkpoint, public, get_checkpoint_id(config))
        self._append(thread_id, lambda thread: thread.put_edit(namespace, saved))
        return _config(thread_id, namespace, saved.id)

    def put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        thread_id, namespace = _address(config)
        stored = [
            [WRITES_IDX_MAP.get(channel, index), channel, encode(value, f"The value for {channel!r}")]
            for index, (channel, value) in enumerate(writes)
        ]
        place = {"namespace": namespace, "id": get_checkpoint_id(config)}
        edit = {"op": "writes", **place, "task": task_id, "path": task_path, "writes": stored}
        self._append(thread_id, lambda _: edit)

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return await self._await(self.get_tuple, config)

    async def alist(
        self,
        config: RunnableConfig | None,
        *,
        filter: dict[str, Any] | None = None,
        before: RunnableConfig | None = None,
        limit: int | None = None,
    ) -> AsyncIterator[CheckpointTuple]:
        found = self.list(config, filter=filter, before=before, limit=limit)
        while page := await self._await(lambda: [*islice(found, _PAGE)]):
            for each in page:
                yield each

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        return await self._await(self.put, config, checkpoint, metadata, new_versions)

    async def aput_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str, task_path: str = ""
    ) -> None:
        await self._await(self.put_writes, config, writes, task_id, task_path)


class MemorySaver(ThreadSaver):
    """A `MemorySaver` keeps one thread in memory, for one invocation of a graph in one pass of a run."""

    def __init__(self, thread_id: str, thread: Thread) -> None:
        super().__init__()
        self.thread, self._thread_id, self._lock = thread, thread_id, threading.Lock()

    def _read(self, thread_id: str) -> Thread:
        with self._lock:
            return self.thread.copy()

    def _append(self, thread_id: str, make: Callable[[Thread], Edit | None]) -> None:
        with self._lock:
            if (edit := make(self.thread)) is not None:
                self.thread.apply(edit)

    def _thread_ids(self) -> Iterator[str]:
        yield self._thread_id

    async def _await(self, method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return method(*args, **kwargs)


class SagaCheckpointer(ThreadSaver):
    """A `SagaCheckpointer` is a LangGraph checkpointer that keeps its threads in an application's event log.

    They are the same threads that a `durable` graph uses inside a run. The thread `ana` is the fact
    `langgraph/ana`.
    """

    def __init__(self, app: "Orchestrator") -> None:
        if not hasattr(type(app), "facts"):
            raise InvalidInput(f"SagaCheckpointer takes an Orchestrator, not {short_repr(app)}.")
        super().__init__()
        self._app = app
        self._cached: OrderedDict[str, tuple[Thread, threading.Lock]] = OrderedDict()
        self._lock = threading.Lock()

    def delete_thread(self, thread_id: str) -> None:
        self._append(str(thread_id), lambda thread: {"op": "clear"} if thread.version else None)

    def delete_for_runs(self, run_ids: Sequence[str]) -> None:
        def made_by_runs(thread: Thread) -> builtins.list[Place]:
            return [at for at, saved in thread.checkpoints.items() if saved.metadata.get("run_id") in run_ids]

        for thread_id in self._thread_ids() if run_ids else ():
            self._append(thread_id, partial(_deletion, made_by_runs))

    def copy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        source, target = self._read(str(source_thread_id)), str(target_thread_id)
        for (namespace, _), saved in source.checkpoints.items():
            self._append(target, partial(Thread.put_edit, namespace=namespace, saved=saved))
        for (namespace, id), writes in source.writes.items():
            by_task: dict[tuple[str, str], builtins.list[Any]] = {}
            for (task, index), (path, channel, value) in writes.items():
                by_task.setdefault((task, path), []).append([index, channel, value])
            for (task, path), stored in by_task.items():
                edit = {"op": "writes", "namespace": namespace, "id": id, "task": task, "path": path}
                self._append(target, partial(_given, edit | {"writes": stored}))

    def prune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        check_choice(strategy, "strategy", ("keep_latest", "delete"))
        for thread_id in thread_ids:
            if strategy == "delete":
                self.delete_thread(thread_id)
            else:
                self._append(str(thread_id), partial(_deletion, _superseded))

    async def adelete_thread(self, thread_id: str) -> None:
        await self._await(self.delete_thread, thread_id)

    async def adelete_for_runs(self, run_ids: Sequence[str]) -> None:
        await self._await(self.delete_for_runs, run_ids)

    async def acopy_thread(self, source_thread_id: str, target_thread_id: str) -> None:
        await self._await(self.copy_thread, source_thread_id, target_thread_id)

    async def aprune(self, thread_ids: Sequence[str], *, strategy: str = "keep_latest") -> None:
        await self._await(self.prune, thread_ids, strategy=strategy)

    def _read(self, thread_id: str) -> Thread:
        thread, lock = self._cached_thread(thread_id)
        with lock:
            thread.catch_up(self._app.facts, thread_id)
            return thread.copy()

    def _append(self, thread_id: str, make: Callable[[Thread], Edit | None]) -> None:
        thread, lock = self._cached_thread(thread_id)
        with lock:
            thread.append(self._app.facts, thread_id, make)

    def _thread_ids(self) -> Iterator[str]:
        after = None
        while page := self._app.facts.list(KEY_PREFIX, after=after, limit=_PAGE):
            yield from (fact.key.removeprefix(KEY_PREFIX) for fact in page)
            after = page[-1].key

    async def _await(self, method: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await asyncio.to_thread(method, *args, **kwargs)

    def _cached_thread(self, thread_id: str) -> tuple[Thread, threading.Lock]:
        with self._lock:
            found = self._cached.setdefault(thread_id, (Thread(), threading.Lock()))
            self._cached.move_to_end(thread_id)
            if len(self._cached) > _CACHED_THREADS:
                self._cached.popitem(last=False)
            return found


def as_saved(checkpoint: Checkpoint, metadata: dict[str, Any], parent: str | None) -> Saved:
    """Returns one of LangGraph's checkpoints in the form that a thread holds."""
    body = {name: value for name, value in checkpoint.items() if name not in ("id", "ts")}
    stored = encode(body, "The graph's state"), encode(metadata, "The checkpoint's metadata")
    return Saved(checkpoint["id"], checkpoint["ts"], parent, *stored)


def _as_tuple(thread: Thread, thread_id: str, namespace: str, saved: Saved) -> CheckpointTuple:
    writes = thread.writes.get((namespace, saved.id), {})
    in_order = sorted(writes, key=lambda key: writes_sort_key(writes[key][0], *key))
    return CheckpointTuple(
        _config(thread_id, namespace, saved.id),
        decode(saved.body) | {"id": saved.id, "ts": saved.time},
        decode(saved.metadata),
        _config(thread_id, namespace, saved.parent) if saved.parent else None,
        [(key[0], writes[key][1], decode(writes[key][2])) for key in in_order],
    )


def _address(config: RunnableConfig) -> tuple[str, str]:
    given = config.get("configurable", {})
    if given.get("thread_id") is None:
        raise InvalidInput(
            'A graph with a checkpointer needs a config with {"configurable": {"thread_id": ...}}.'
        )
    return str(given["thread_id"]), given.get("checkpoint_ns") or ""


def _config(thread_id: str, namespace: str, id: str) -> RunnableConfig:
    return {"configurable": {"thread_id": thread_id, "checkpoint_ns": namespace, "checkpoint_id": id}}


def _given(edit: Edit, thread: Thread) -> Edit:
    return edit


def _deletion(choose: Callable[[Thread], list[Place]], thread: Thread) -> Edit | None:
    places = choose(thread)
    return {"op": "delete", "places": [*map(list, places)]} if places else None


def _superseded(thread: Thread) -> list[Place]:
    """Lists the checkpoints that the latest of each namespace does not need.

    A `DeltaChannel` is rebuilt from the writes of earlier checkpoints, back to one that has its whole value.
    """
    needed = set()
    for namespace in {namespace for namespace, _ in thread.checkpoints}:
        saved = thread.latest(namespace)
        missing = set(saved.metadata.get("counters_since_delta_snapshot") or ()) if saved else set()
        while saved is not None:
            needed.add((namespace, saved.id))
            missing -= saved.body["channel_values"].keys()
            saved = thread.checkpoints.get((namespace, saved.parent or "")) if missing else None
    return [place for place in thread.checkpoints if place not in needed]
