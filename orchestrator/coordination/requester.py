"""This module defines how the `facts`, `markers` and `decisions` APIs reach the database, and as whom."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic import TypeAdapter

from orchestrator.coordination.decisions.commands import ReadOutcome
from orchestrator.coordination.facts.rules import Origin
from orchestrator.coordination.markers.queries import Marker
from orchestrator.engine.group_commit import Engine
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict, OrchestratorError
from orchestrator.limits import check_name
from orchestrator.rules.checkpoints import MARKER_RELEASE_PREFIX
from orchestrator.rules.lanes import shorten
from orchestrator.saga.fact import Fact, FactTypes
from orchestrator.store.connection import Connection

T = TypeVar("T")

Job = Callable[[Transaction, Origin], T]
FactsByKey = dict[str, Fact]


class AnswerCodec(NamedTuple, Generic[T]):
    """An `AnswerCodec` converts the result of a step's call to JSON, and back when the step is replayed."""

    store: Callable[[T], Any]
    load: Callable[[Any], T]


JSON_CODEC: AnswerCodec[Any] = AnswerCodec(lambda value: value, lambda stored: stored)


def codec_for_type(kind: type[T]) -> AnswerCodec[T]:
    """Returns an `AnswerCodec` that converts values of this type with pydantic."""
    return AnswerCodec(
        lambda value: _adapter(kind).dump_python(value, mode="json"),
        lambda stored: _adapter(kind).validate_python(stored),
    )


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)
MARKER_CODEC = codec_for_type(Marker)


def release_stem(key: str, agent: str) -> str:
    """Returns the prefix of the checkpoint name for a step's release of a marker (a contested key)."""
    return MARKER_RELEASE_PREFIX + shorten(f"{key} {agent}")


class Requester:
    """A `Requester` performs the reads and writes of `Facts`, `Markers` and `Decisions` for an application.

    This class performs each call directly, and stores nothing. A step uses a subclass that checks the step's
    claim before each write, and stores each call so that nothing is repeated when the step's function runs
    again. A `stem` parameter is the prefix of the checkpoint name under which a step stores the call.
    """

    # In a step, this is the command that records that the step has read a decision's outcome.
    read_outcome_command: ReadOutcome | None = None

    def __init__(
        self, engine: Callable[[], Engine], actor: str, types: FactTypes, max_value_bytes: int
    ) -> None:
        self.engine = engine
        self.actor = actor
        self.types = types
        self.max_value_bytes = max_value_bytes

    def checking(self) -> AbstractContextManager[None]:
        """Returns a context in which to check a call's arguments.

        In a step, an error in this context is not retried, because the argument would be invalid again.
        """
        return nullcontext()

    def refuse_blocking(self, call: str, instead: str) -> None:
        """Refuses a blocking call inside a step, where it would occupy a worker. Elsewhere it does nothing.

        The error names the blocking `call`, and recommends the call `instead`.
        """

    def actor_or_default(self, by: str | None) -> str:
        """Returns who to record as making a write: the validated name `by`, or by default this requester."""
        return self.actor if by is None else check_name(by, "by")

    def actor_for(self, name: str) -> str:
        """Returns the actor that the log records for a call that is made in the name of `name`."""
        return name

    def decode(self, stored: Fact) -> Fact:
        """Returns a shared fact (a versioned value), decoded as the type that is declared for its key."""
        return self.types.decode(stored)

    def decode_all(self, stored: FactsByKey) -> FactsByKey:
        return {key: self.decode(fact) for key, fact in stored.items()}

    @contextmanager
    def decoding_conflicts(self) -> Iterator[None]:
        """Decodes the shared values in the `current` attribute of any `Conflict` that the block raises."""
        try:
            yield
        except Conflict as conflict:
            conflict.current = self.decode_all(conflict.current)
            raise

    def read(self, query: Callable[[Connection], T]) -> T:
        return self.engine().database.read(query)

    def commit(self, job: Job[T], *, has_effect: bool = True) -> T:
        """Runs `job` in a transaction.

        `has_effect` is false for a job that only reads on the caller's behalf.
        """
        return self.engine().commit(lambda transaction: job(transaction, Origin(self.actor)))

    def answer(self, question: tuple[Any, ...], get: Callable[[], T], stored: AnswerCodec[T]) -> T:
        """Returns `get()`. A step stores the value, and gets it back each time its function runs again.

        `question` identifies the read. It is a word for the kind of read, followed by the JSON arguments.
        """
        return get()

    def claim(self, key: str, agent: str, job: Job[Marker]) -> Marker:
        """Commits an agent's claim on a marker (a key that agents compete for).

        A step stores the outcome, and gets it back each time its function runs again. However, a step that
        failed just after it released the marker makes the claim again.
        """
        return self.commit(job)

    def has_made(self, stem: str) -> bool:
        """Returns whether the step has already stored a request whose checkpoint name begins with `stem`."""
        return False

    def request(
        self,
        stem: str,
        job: Job[T | OrchestratorError],
        stored: AnswerCodec[T],
        *,
        asked: Any = None,
        is_new: bool = True,
    ) -> T:
        """Commits `job` and returns its value. If the job returns an error, that is raised after the commit.

        A step makes the request only once. `asked` holds the request's arguments, which must be the same each
        time the step's function runs again. If `is_new` is true, the request begins something new, and so is
        refused once the run has been cancelled.
        """
        if isinstance(outcome := self.commit(job), OrchestratorError):
            raise outcome
        return outcome

    def update(
        self, stem: str, name: str | None, fn: object, attempt: Callable[[], FactsByKey]
    ) -> FactsByKey:
        """Calls `attempt`, which updates shared facts (versioned values) through `write`.

        A step that has already made this update gets the stored outcome instead.
        """
        return attempt()

    def put(self, stem: str, values: Any, by_content: str, attempt: Callable[[], FactsByKey]) -> FactsByKey:
        """Calls `attempt`, which writes `values` to shared facts (versioned values) through `write`.

        A step writes only once, and must give the same values each time its function runs again. `by_content`
        is the checkpoint name that the same write had in version 1 of the log's format.
        """
        return attempt()

    def write(self, job: Job[FactsByKey]) -> FactsByKey:
        """Commits a job that writes shared facts (versioned values), and returns the facts as written."""
        return self.commit(job)


class RemoteRequester(Requester):
    """A `RemoteRequester` performs reads and writes for a client of the HTTP server.

    The log records the client's access token as the actor, whichever voter's or agent's name the client
    gives. Shared values stay plain JSON.
    """

    def actor_for(self, name: str) -> str:
        return self.actor

    def decode(self, stored: Fact) -> Fact:
        return stored
