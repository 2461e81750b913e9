"""This module reads entities for the command line and the servers, which may not have the entities' code.

None of these functions checks permissions. `app.authorization` does that.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.run import Run
from orchestrator.coordination.entities import queries
from orchestrator.coordination.entities.queries import EntityStatus
from orchestrator.errors import InvalidInput, NotFound, did_you_mean, short_repr
from orchestrator.events.envelope import Event
from orchestrator.history.search import EventFilter
from orchestrator.queries import entity_calls, entity_kinds, non_run_streams
from orchestrator.queries.entity_calls import EntityCall
from orchestrator.queries.run_status import ErrorInfo, RunStatus, step_named
from orchestrator.queries.saga_plans import Plans
from orchestrator.rules.state import OPEN_STATUSES, Status
from orchestrator.saga import codec_metadata
from orchestrator.saga.compiler import Program
from orchestrator.saga.entity import Entity, check_entity_key, check_entity_name
from orchestrator.store.connection import Connection

# The nearest name to a misspelt one is sought among at most this many of the database's kinds of entity.
_MAX_KINDS_COMPARED = 200


@dataclass(frozen=True, slots=True)
class EntityDetails(EntityStatus):
    """An `EntityDetails` is an entity's status, with the first calls of its queue and its latest other calls.

    `queue` begins with the call whose turn it is. `recent` has the calls before that one, newest first.
    """

    queue: list[EntityCall]
    recent: list[EntityCall]


@dataclass(frozen=True, slots=True)
class CallOutcome:
    """A `CallOutcome` says how far a call of an entity's handler has got. `id` is the id of the call's run.

    `result` is the handler's result once `status` is `completed`. `error` says why the call has failed.
    """

    id: str
    status: Status
    result: Any
    error: ErrorInfo | None


def known_stream(app: Orchestrator, entity: str, key: str) -> str:
    """Checks an entity's name and key, and that its kind is known. Returns the name of its stream."""
    stream = queries.stream_of(check_entity_name(entity), check_entity_key(key))
    require_kind(app, entity)
    return stream


def id_of(status: EntityStatus) -> str:
    """Returns an entity as `NAME:KEY`, which is the cursor for the next page of a list."""
    return f"{status.entity}:{status.key}"


def parse_id(text: str | None, what: str) -> tuple[str, str] | None:
    """Splits `NAME:KEY`, in which only the key may have colons. `what` names the text in an error."""
    if text is None:
        return None
    entity, colon, key = text.partition(":")
    if not (entity and colon and key):
        raise InvalidInput(f"{what} {short_repr(text)} is not an entity's name and key, such as cart:ana.")
    return entity, key


def handlers(app: Orchestrator) -> dict[str, dict[str, Program]]:
    """Returns the latest version of each handler that the application has, by entity and handler's name."""
    registry = app._runtime.registry
    return {
        entity.name: {name: registry.handler(entity, name) for name, _ in sorted(entity._handlers)}
        for entity in registry.entities()
    }


def require_known(app: Orchestrator, entity: str) -> None:
    """Raises `NotFound` unless the application has the code of this kind of entity."""
    app._runtime.registry.entity(entity)


def require_kind(app: Orchestrator, entity: str) -> None:
    """Raises `NotFound` unless the application or the database knows this kind of entity.

    The error may name another kind, so first refuse a caller who may not read them all.
    """
    declared = [each.name for each in app._runtime.registry.entities()]
    if check_entity_name(entity) in declared:
        return
    if app._runtime.read(lambda connection, _: entity_kinds.is_stored(connection, entity)):
        return
    stored = app._runtime.read(
        lambda connection, _: [*islice(entity_kinds.names(connection), _MAX_KINDS_COMPARED)]
    )
    in_code = ", and this application has none" if declared else ""
    hint = did_you_mean(entity, [*declared, *stored])
    raise NotFound(f"The database has no call of an entity named {entity!r}{in_code}.{hint}")


def with_first_state(app: Orchestrator, status: EntityStatus) -> EntityStatus:
    """Fills in the state of an entity that no call has changed, if the application has the entity's code."""
    known = (each for each in app._runtime.registry.entities() if each.name == status.entity)
    if status.state is not None or (entity := next(known, None)) is None:
        return status
    return replace(status, state=_first_state(app, entity))


def details(app: Orchestrator, entity: str, key: str, limit: int) -> EntityDetails:
    """Returns an entity's status, with up to `limit` of its queued calls and as many of its earlier calls."""
    stream = known_stream(app, entity, key)

    def read(connection: Connection, _: Plans) -> EntityDetails:
        head = non_run_streams.head(connection, stream)
        status, turn = queries.status(connection, stream, head), queries.queue_of(head)
        first = turn.current_version if turn.current is not None else head.version + 1
        queued = min(limit, 0 if turn.current is None else turn.waiting + 1)
        return EntityDetails(
            **{name: getattr(status, name) for name in EntityStatus.__dataclass_fields__},
            queue=entity_calls.from_version(connection, stream, first, queued),
            recent=entity_calls.before_version(connection, stream, first, limit),
        )

    found = app._runtime.read(read)
    return replace(found, state=with_first_state(app, found).state)


def calls(app: Orchestrator, entity: str, key: str, before: int | None, limit: int) -> list[EntityCall]:
    """Returns a page of the calls that an entity accepted before the version `before`, newest first."""
    stream = known_stream(app, entity, key)
    return app._runtime.read(
        lambda connection, _: entity_calls.before_version(connection, stream, before, limit)
    )


def events(app: Orchestrator, entity: str, key: str, after: int, page: int = 1_000) -> Iterator[Event]:
    """Yields an entity's events after the version `after`, and reads up to `page` of them at a time."""
    stream = known_stream(app, entity, key)
    while records := app._runtime.log_reader.page(stream, after, page):
        after = records[-1].version
        yield from EventFilter().events(records)


def outcome_of(app: Orchestrator, call: RunStatus) -> CallOutcome:
    """Returns the outcome of a call, given its run's status. A large result is loaded in full."""
    result = app.artifact(step_named(call, None)[1].result) if call.status == "completed" else None
    return CallOutcome(call.id, call.status, result, call.error)


def turns_until(app: Orchestrator, entity: str, key: str, call: Run[Any]) -> Iterator[str]:
    """Yields the run whose turn it is, each time that changes, until the call `call` has ended.

    The caller executes each run. The iteration also ends if a run still has its turn after that.
    """
    handle, last = app.entity(entity, key), None
    while call._brief_status().status in OPEN_STATUSES:
        if (current := handle.status().current) is None or current == last:
            return
        yield (last := current)


def _first_state(app: Orchestrator, entity: Entity[Any]) -> Any:
    shape, what = entity._state(), f"The first state of entity {entity.name!r}"
    return codec_metadata.remove(shape.codec.store(shape.first(), what, app._runtime.max_value_bytes))
