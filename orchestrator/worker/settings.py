"""A worker's settings, checked."""

import itertools
import json
import os
import socket
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, TypedDict

from orchestrator.durations import Duration, parse, seconds
from orchestrator.errors import InvalidInput, LimitExceeded
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.events.types import WorkerKind
from orchestrator.limits import MAX_CONCURRENCY, MAX_TAGS, check_int, check_name, check_names, storable
from orchestrator.rules.lanes import Code, Lane
from orchestrator.rules.workers import Said
from orchestrator.store.heartbeats import Heartbeat

DEFAULT_CONCURRENCY = 32
DEFAULT_LEASE_S = 15.0

# When a worker ends by itself: never, once nothing that it could run is left, or once nothing is due now.
Until = Literal["stopped", "idle", "drained"]

_serial = itertools.count(1)


class WorkOptions(TypedDict, total=False):
    until_idle: bool
    concurrency: int
    queues: Iterable[str] | None
    lease: Duration | None
    name: str | None
    tags: Iterable[str] | None


@dataclass(frozen=True, slots=True)
class Settings:
    """`only` confines the worker to one stream. A guest is listed only once it has had to renew."""

    name: str
    concurrency: int = DEFAULT_CONCURRENCY
    lease_s: float = DEFAULT_LEASE_S
    queues: list[str] | None = None
    tags: tuple[str, ...] = ()
    until: Until = "stopped"
    only: str | None = None
    kind: WorkerKind = "worker"

    def serves(self, lane: Lane) -> bool:
        return lane.suits(self.name, self.queues, self.tags)

    def heartbeat(self, state: Said, codes: list[Code]) -> Heartbeat:
        """Its times are filled in by the transaction that writes it."""
        lists = map(json.dumps, (self.queues, self.tags, codes))
        return Heartbeat(
            self.name, 0, state, self.kind, host_name(), os.getpid(), self.concurrency, 0, 0, *lists
        )


def settings_from(
    *,
    until_idle: bool = False,
    concurrency: int = DEFAULT_CONCURRENCY,
    queues: Iterable[str] | None = None,
    lease: Duration | None = None,
    name: str | None = None,
    tags: Iterable[str] | None = None,
) -> Settings:
    served = None if queues is None else check_names(queues, "A queue's name")
    if served == []:
        raise InvalidInput("queues is empty, so the worker would never work. Leave it out to serve all.")
    return Settings(
        name=default_name() if name is None else check_name(name, "A worker's name"),
        concurrency=check_int(concurrency, "concurrency", 1, MAX_CONCURRENCY),
        lease_s=default_lease_s() if lease is None else seconds(lease, "lease", zero=False),
        queues=served,
        tags=_tags(tags),
        until="idle" if until_idle else "stopped",
    )


def for_one_run(run_id: str) -> Settings:
    return replace(settings_from(until_idle=True), only=RUN_PREFIX + run_id, kind="guest")


def for_drain() -> Settings:
    return replace(settings_from(concurrency=1), until="drained", kind="guest")


def for_agent(name: str, queue: str, lease: Duration, tags: Iterable[str]) -> Settings:
    """It has one slot, so it counts as full while it holds a claim."""
    return Settings(
        check_name(name, "A worker's name"),
        concurrency=1,
        lease_s=seconds(lease, "lease", zero=False),
        queues=[check_name(queue, "The queue's name")],
        tags=_tags(tags or ()),
        kind="agent",
    )


def default_name() -> str:
    serial = next(_serial)
    return f"{host_name()}-{os.getpid()}" + (f"-{serial}" if serial > 1 else "")


def default_lease_s() -> float:
    """From the environment, since `dramatiq`, `run` and `drain` have no other way to be told."""
    variable = "ORCHESTRATOR_LEASE"
    text = os.environ.get(variable, "").strip()
    return seconds(parse(text, variable), variable, zero=False) if text else DEFAULT_LEASE_S


def _tags(given: Iterable[str] | None) -> tuple[str, ...]:
    """By default from the environment, since `dramatiq`, `run` and `drain` have no other way to be told."""
    if given is None:
        given = filter(None, map(str.strip, os.environ.get("ORCHESTRATOR_TAGS", "").split(",")))
    if len(tags := tuple(dict.fromkeys(check_names(given, "A tag")))) > MAX_TAGS:
        raise LimitExceeded(f"A worker has {len(tags):,} tags; the limit is {MAX_TAGS}.")
    return tags


def host_name() -> str:
    return storable(socket.gethostname().partition(".")[0])
