"""On whose behalf facts, markers and decisions are read and written."""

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
from orchestrator.rules.checkpoints import RELEASE
from orchestrator.rules.lanes import brief
from orchestrator.saga.fact import Fact, FactTypes
from orchestrator.store.connection import Connection

T = TypeVar("T")

Job = Callable[[Transaction, Origin], T]
Written = dict[str, Fact]


class AnswerCodec(NamedTuple, Generic[T]):
    """How a step stores an answer as JSON, and gets it back in a later pass."""

    store: Callable[[T], Any]
    load: Callable[[Any], T]


AS_IT_IS: AnswerCodec[Any] = AnswerCodec(lambda value: value, lambda stored: stored)


def by_type(kind: type[T]) -> AnswerCodec[T]:
    return AnswerCodec(
        lambda value: _adapter(kind).dump_python(value, mode="json"),
        lambda stored: _adapter(kind).validate_python(stored),
    )


_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)
MARKER = by_type(Marker)


def release_of(key: str, agent: str) -> str:
    """The stem of the name that a step remembers it by."""
    return RELEASE + brief(f"{key} {agent}")


class Author:
    """An application. A step is one too, whose claim is checked and whose writes are remembered."""

    # What a step says as it reads a decision.
    reading: ReadOutcome | None = None

    def __init__(
        self, engine: Callable[[], Engine], actor: str, types: FactTypes, max_value_bytes: int
    ) -> None:
        self.engine = engine
        self.actor = actor
        self.types = types
        self.max_value_bytes = max_value_bytes

    def checking(self) -> AbstractContextManager[None]:
        """Around checks on what the caller gives."""
        return nullcontext()

    def refuse_blocking(self, call: str, instead: str) -> None:
        """Before a wait that holds its thread."""

    def name_or_own(self, by: str | None) -> str:
        return self.actor if by is None else check_name(by, "by")

    def sign(self, name: str) -> str:
        """The actor of what is said in this name."""
        return name

    def decode(self, stored: Fact) -> Fact:
        return self.types.decode(stored)

    def decode_all(self, stored: Written) -> Written:
        return {key: self.decode(fact) for key, fact in stored.items()}

    @contextmanager
    def decoding_conflicts(self) -> Iterator[None]:
        try:
            yield
        except Conflict as conflict:
            conflict.current = self.decode_all(conflict.current)
            raise

    def read(self, query: Callable[[Connection], T]) -> T:
        return self.engine().database.read(query)

    def commit(self, job: Job[T], *, has_effect: bool = True) -> T:
        return self.engine().commit(lambda transaction: job(transaction, Origin(self.actor)))

    def answer(self, question: tuple[Any, ...], get: Callable[[], T], stored: AnswerCodec[T]) -> T:
        """A step gets the same answer in each pass. `question` is a word for it, and its JSON arguments."""
        return get()

    def claim(self, key: str, agent: str, job: Job[Marker]) -> Marker:
        """An answer too, but a step claims again if it has failed just after its release."""
        return self.commit(job)

    def has_made(self, stem: str) -> bool:
        """Says whether an earlier pass of a step has made a request of this stem."""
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
        """Raises a refusal that the job gives.

        A step makes it once, and each pass must have `asked` the same. After a cancel, it is refused
        if it `is_new`.
        """
        if isinstance(outcome := self.commit(job), OrchestratorError):
            raise outcome
        return outcome

    def update(self, stem: str, name: str | None, fn: object, attempt: Callable[[], Written]) -> Written:
        """`attempt` ends with a `write`. A step that has done it before gets that outcome."""
        return attempt()

    def put(self, stem: str, values: Any, by_content: str, attempt: Callable[[], Written]) -> Written:
        """The same, for `values` that each pass of a step must repeat."""
        return attempt()

    def write(self, job: Job[Written]) -> Written:
        return self.commit(job)


class RemoteAuthor(Author):
    """A server's caller. The log names its token, whatever names it speaks in. Its facts are plain JSON."""

    def sign(self, name: str) -> str:
        return self.actor

    def decode(self, stored: Fact) -> Fact:
        return stored
