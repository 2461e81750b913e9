"""This module validates the options of a worker, or of an external program that claims tasks."""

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
from orchestrator.rules.lanes import CodeRef, Lane
from orchestrator.rules.workers import ReportedStatus
from orchestrator.store.heartbeats import Heartbeat

DEFAULT_CONCURRENCY = 32
DEFAULT_LEASE_S = 15.0

# When a worker ends: when it is stopped, when no work that it could run is left, or when none is due now.
Until = Literal["stopped", "idle", "drained"]

_serial = itertools.count(1)


class WorkOptions(TypedDict, total=False):
    """This type lists the keyword arguments that `app.work` and `app.worker` accept."""

    until_idle: bool
    concurrency: int
    queues: Iterable[str] | None
    lease: Duration | None
    name: str | None
    tags: Iterable[str] | None


@dataclass(frozen=True, slots=True)
class WorkerSettings:
    """A `WorkerSettings` holds the validated options of a worker or external program that claims tasks."""

    name: str
    concurrency: int = DEFAULT_CONCURRENCY
    lease_s: float = DEFAULT_LEASE_S
    queues: list[str] | None = None
    tags: tuple[str, ...] = ()
    until: Until = "stopped"
    # The stream of the one run that the worker is limited to, together with that run's descendants.
    only_run: str | None = None
    # A "guest" is the temporary worker of `app.run` or `app.drain`. It is listed only once it renews a lease.
    kind: WorkerKind = "worker"

    def serves(self, lane: Lane) -> bool:
        """Returns whether the worker's name, queues and tags allow it to claim the tasks of `lane`.

        A lane is a group of ready tasks that the same workers can claim.
        """
        return lane.accepts_worker(self.name, self.queues, self.tags)

    def heartbeat(self, state: ReportedStatus, codes: list[CodeRef]) -> Heartbeat:
        """Returns a heartbeat for the worker. The transaction that writes it fills in the times."""
        return Heartbeat(
            name=self.name,
            steals=0,
            state=state,
            kind=self.kind,
            host=host_name(),
            pid=os.getpid(),
            concurrency=self.concurrency,
            seen_us=0,
            deadline_us=0,
            queues=json.dumps(self.queues),
            tags=json.dumps(self.tags),
            codes=json.dumps(codes),
        )


def settings_from(
    *,
    until_idle: bool = False,
    concurrency: int = DEFAULT_CONCURRENCY,
    queues: Iterable[str] | None = None,
    lease: Duration | None = None,
    name: str | None = None,
    tags: Iterable[str] | None = None,
) -> WorkerSettings:
    """Validates a user's options for a worker, and returns them with the defaults filled in."""
    served = None if queues is None else check_names(queues, "A queue's name")
    if served == []:
        raise InvalidInput("queues is empty, so the worker would never work. Leave it out to serve all.")
    return WorkerSettings(
        name=default_name() if name is None else check_name(name, "A worker's name"),
        concurrency=check_int(concurrency, "concurrency", 1, MAX_CONCURRENCY),
        lease_s=default_lease_s() if lease is None else seconds(lease, "lease", zero=False),
        queues=served,
        tags=_tags(tags),
        until="idle" if until_idle else "stopped",
    )


def for_one_run(run_id: str) -> WorkerSettings:
    """Returns the settings of the temporary worker that `app.run` uses to execute one run."""
    return replace(settings_from(until_idle=True), only_run=RUN_PREFIX + run_id, kind="guest")


def for_drain() -> WorkerSettings:
    """Returns the settings of the temporary worker that `app.drain` uses to execute all the tasks now due."""
    return replace(settings_from(concurrency=1), until="drained", kind="guest")


def for_agent(name: str, queue: str, lease: Duration, tags: Iterable[str]) -> WorkerSettings:
    """Returns the settings of an external agent: a program that claims tasks but is not a worker.

    Its concurrency is 1, so it counts as full while it holds a claim.
    """
    return WorkerSettings(
        check_name(name, "A worker's name"),
        concurrency=1,
        lease_s=seconds(lease, "lease", zero=False),
        queues=[check_name(queue, "The queue's name")],
        tags=_tags(tags or ()),
        kind="agent",
    )


def default_name() -> str:
    """Returns a new worker name, made from the host's name and the process id."""
    serial = next(_serial)
    return f"{host_name()}-{os.getpid()}" + (f"-{serial}" if serial > 1 else "")


def default_lease_s() -> float:
    """Returns the default length of a lease in seconds, from `ORCHESTRATOR_LEASE` if that is set.

    The variable is the only way to set the lease for the workers of `dramatiq`, `app.run` and `app.drain`.
    """
    variable = "ORCHESTRATOR_LEASE"
    text = os.environ.get(variable, "").strip()
    return seconds(parse(text, variable), variable, zero=False) if text else DEFAULT_LEASE_S


def _tags(given: Iterable[str] | None) -> tuple[str, ...]:
    """Validates a worker's tags, which default to those in the variable `ORCHESTRATOR_TAGS`.

    That default also gives tags to the workers of `dramatiq`, `app.run` and `app.drain`.
    """
    if given is None:
        given = filter(None, map(str.strip, os.environ.get("ORCHESTRATOR_TAGS", "").split(",")))
    if len(tags := tuple(dict.fromkeys(check_names(given, "A tag")))) > MAX_TAGS:
        raise LimitExceeded(f"A worker has {len(tags):,} tags; the limit is {MAX_TAGS}.")
    return tags


def host_name() -> str:
    """Returns this machine's name, without its domain."""
    return storable(socket.gethostname().partition(".")[0])
