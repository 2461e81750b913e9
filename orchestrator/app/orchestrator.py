"""The application: how it is built and closed. What it does is in `methods`."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from orchestrator.app.methods.coordinating import Coordinating
from orchestrator.app.methods.dispatching import Dispatching
from orchestrator.app.methods.keeping import Keeping
from orchestrator.app.methods.overseeing import Overseeing
from orchestrator.app.methods.working import Working
from orchestrator.app.runtime import Declared, Kept, Lent, Runtime
from orchestrator.app.tokens import Tokens
from orchestrator.errors import DefinitionError, shown
from orchestrator.forensics.compacting.retention import Retention
from orchestrator.limits import DEFAULT_RESULT_BYTES, DEFAULT_VALUE_BYTES, bounded, listed_as, value_bytes
from orchestrator.observing.redaction import Redactor
from orchestrator.saga.fact import FactTypes
from orchestrator.saga.policies.reading import Source
from orchestrator.saga.queue import Queue, plans_of
from orchestrator.saga.registry import Registry
from orchestrator.saga.saga import Saga
from orchestrator.saga.trigger import Trigger, checked_triggers
from orchestrator.saga.view import View, views_by_name
from orchestrator.store.location import Location, database_at
from orchestrator.store.storage import Folders, Place
from orchestrator.twins import awaitable
from orchestrator.workers.lifespan import Lifespan
from orchestrator.workers.middleware import Middleware

if TYPE_CHECKING:
    import dramatiq


class Orchestrator(Working, Overseeing, Dispatching, Coordinating, Keeping):
    """Sagas on one database. Building one does no I/O; first use creates the tables where they are absent.

    `url` defaults to `ORCHESTRATOR_DB`, then `sqlite:///orchestrator.db`. Threads may share one.
    `schema` is where the tables go on PostgreSQL. `broker` is a Redis or RabbitMQ URL, or a Dramatiq broker.
    `facts` gives types to patterns of facts' keys. Those, `queues` and `triggers` are recorded on first use,
    and bind every process. Its workers keep `views` up to date.
    `policies` is a YAML or TOML file, read at once, and defaults to `ORCHESTRATOR_POLICIES`.
    `artifacts` and `archive` are folders or fsspec URLs, for large results and for compacted events.
    `redact` is given each error's text before it is stored, logged or traced, and returns what may be kept.
    """

    def __init__(
        self,
        url: "Location | None" = None,
        *,
        sagas: Iterable[Saga] = (),
        queues: Iterable[Queue] = (),
        views: Iterable[View] = (),
        triggers: Iterable[Trigger] = (),
        facts: Mapping[str, Any] | None = None,
        policies: Source | None = None,
        broker: "str | dramatiq.Broker | None" = None,
        deps: Any = None,
        lifespan: Lifespan | None = None,
        middleware: Iterable[Middleware] = (),
        schema: str | None = None,
        max_value_bytes: int | None = None,
        max_result_bytes: int | None = None,
        artifacts: Place | None = None,
        archive: Place | None = None,
        retention: Retention | None = None,
        redact: Callable[[str], str] | None = None,
    ) -> None:
        if lifespan is not None and not callable(lifespan):
            raise DefinitionError("lifespan must be a function that returns a context manager.")
        layers = (
            tuple(bounded(middleware, "middleware=", error=DefinitionError))
            if isinstance(middleware, Iterable)
            else (None,)
        )
        if not all(map(callable, layers)):
            raise DefinitionError(
                "middleware must be a list of functions that each return a context manager."
            )
        declared = Declared(plans_of(queues), checked_triggers(triggers))
        registry = Registry(
            [*listed_as(sagas, Saga, "sagas"), *(trigger.saga for trigger in declared.triggers)],
            os.environ.get("ORCHESTRATOR_POLICIES") or None if policies is None else policies,
        )
        if not isinstance(retention, Retention | None):
            raise DefinitionError(f"retention= takes a Retention, not {shown(retention)}.")
        sizes = (
            value_bytes(max_value_bytes, "max_value_bytes", DEFAULT_VALUE_BYTES),
            value_bytes(max_result_bytes, "max_result_bytes", DEFAULT_RESULT_BYTES),
        )
        lent = Lent(deps, lifespan, layers, *sizes, FactTypes(facts), views_by_name(views), Redactor(redact))
        kept = Kept(Folders.named(archive, artifacts), retention)
        database = database_at(url, schema)
        if retention and database.has_many_writers and not kept.folders.archive:
            raise DefinitionError(
                "On PostgreSQL, retention= needs archive= or ORCHESTRATOR_ARCHIVE: a folder that all workers "
                "share, and that outlasts them. It will have the only copy of old events."
            )
        self._schema = schema
        self._runtime = Runtime(database, registry, declared, lent, kept, broker)

    @property
    def broker(self) -> "dramatiq.Broker":
        """For `dramatiq module:broker`. Such a process runs this application's steps beside your actors."""
        if self._runtime.fleet is None:
            raise DefinitionError("This application has no broker. Give it broker=, a Redis or RabbitMQ URL.")
        return self._runtime.fleet.broker

    @property
    def tokens(self) -> Tokens:
        """The tokens that the server accepts."""
        return Tokens(self._runtime)

    def close(self) -> None:
        """Close the connections. Using the application again opens new ones."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    aclose = awaitable(close)
