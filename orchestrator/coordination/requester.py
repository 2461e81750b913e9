"""This module defines on whose behalf facts, markers and decisions are read and written."""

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
    """An `AnswerCodec` converts the answer to a step's call into JSON, and back again in a later pass."""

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
    """Returns the start of the checkpoint name under which a step stores its release of a marker."""
    return MARKER_RELEASE_PREFIX + shorten(f"{key} {agent}")


class Requester:
    """A `Requester` performs the reads and writes of `Facts`, `Markers` and `Decisions` for an application.

    Each method here does the plain thing, once. A step uses a subclass that checks the step's claim before
    each write, and stores each call so that a later pass of the step repeats nothing. In those methods, a
    `stem` is the start of the checkpoint name under which the step stores the call.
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
        """Wraps the checks of a call's arguments, so that a step does not retry after an invalid argument."""
        return nullcontext()

    def refuse_blocking(self, call: str, instead: str) -> None:
        """Raises in a step, where the blocking `call` would occupy a worker.

        The error recommends `instead`.
        """

    def actor_or_default(self, by: str | None) -> str:
        """Returns the checked name `by`, or this requester's own actor if `by` is None."""
        return self.actor if by is None else check_name(by, "by")

    def actor_for(self, name: str) -> str:
        """Returns the actor that the log records for a call that is made in the name of `name`."""
        return name

    def decode(self, stored: Fact) -> Fact:
        """Returns a stored fact with its value decoded as the type that is declared for its key."""
        return self.types.decode(stored)

    def decode_all(self, stored: FactsByKey) -> FactsByKey:
        return {key: self.decode(fact) for key, fact in stored.items()}

    @contextmanager
    def decoding_conflicts(self) -> Iterator[None]:
        """Decodes the facts in the `current` attribute of any `Conflict` that the block raises."""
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
        """Returns `get()`. A step stores the value, and gets the same value again in each later pass.

        `question` identifies the read. It is a word for the kind of read, followed by the JSON arguments.
        """
        return get()

    def claim(self, key: str, agent: str, job: Job[Marker]) -> Marker:
        """Commits a claim on a marker. A step stores the outcome, as `answer` does.

        However, a step that failed just after it released the marker makes the claim again.
        """
        return self.commit(job)

    def has_made(self, stem: str) -> bool:
        """Returns whether an earlier pass of a step has made a request with this stem."""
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

        A step makes the request only once, and each pass must give the same `asked`. If `is_new` is true, the
        request begins something new, and so is refused after a cancel.
        """
        if isinstance(outcome := self.commit(job), OrchestratorError):
            raise outcome
        return outcome

    def update(
        self, stem: str, name: str | None, fn: object, attempt: Callable[[], FactsByKey]
    ) -> FactsByKey:
        """Calls `attempt`, which updates facts through `write`.

        A step that has done so before gets that outcome.
        """
        return attempt()

    def put(self, stem: str, values: Any, by_content: str, attempt: Callable[[], FactsByKey]) -> FactsByKey:
        """Calls `attempt`, which writes `values` through `write`.

        A step does so once, and each pass must give the same values.

        `by_content` is the name under which a step of log format 1 stored the same write.
        """
        return attempt()

    def write(self, job: Job[FactsByKey]) -> FactsByKey:
        """Commits a job that writes facts, and returns the facts as written."""
        return self.commit(job)


class RemoteRequester(Requester):
    """A `RemoteRequester` acts for a client of the server.

    The log records the client's token as the actor, whichever names the client uses. Facts stay plain JSON.
    """

    def actor_for(self, name: str) -> str:
        return self.actor

    def decode(self, stored: Fact) -> Fact:
        return stored
