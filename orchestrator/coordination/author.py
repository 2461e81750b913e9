"""On whose behalf facts, markers and decisions are read and written."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from hashlib import sha256
from typing import TypeVar

from orchestrator.engine.engine import Engine
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict, OrchestratorError
from orchestrator.limits import check_name
from orchestrator.rules.decisions.commands import Read
from orchestrator.rules.facts import Origin
from orchestrator.saga.fact import Fact, FactTypes
from orchestrator.store.connection import Connection

T = TypeVar("T")

Job = Callable[[Transaction, Origin], T]
Written = dict[str, Fact]


def digest(*values: object) -> str:
    """Stands for JSON values in the name that a step remembers a call by."""
    return sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


class Author:
    """An application. A step is one too, whose claim is checked and whose writes are remembered."""

    # What a step says as it reads a decision.
    reading: Read | None = None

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

    def say(self, job: Job[OrchestratorError | None], stem: str) -> None:
        """Raises the refusal that the job gives. A step does not say it again in a later pass, or term."""
        if refusal := self.commit(job):
            raise refusal

    def write(self, job: Job[Written], name: str | None) -> Written:
        """A step remembers it under this name, and does not repeat it."""
        return self.commit(job)

    def once(self, stem: str, name: str | None, attempt: Callable[[str | None], Written]) -> Written:
        """`attempt` is given the name for its `write`. A step that has done it before gets that outcome."""
        return attempt(None)


class Remote(Author):
    """A server's caller. The log names its token, whatever names it speaks in. Its facts are plain JSON."""

    def sign(self, name: str) -> str:
        return self.actor

    def decode(self, stored: Fact) -> Fact:
        return stored
