"""Who is calling a server, and in whose names they may act."""

from collections.abc import Collection
from math import inf
from typing import NamedTuple

from orchestrator.app import tokens
from orchestrator.clock import steady
from orchestrator.errors import OrchestratorError
from orchestrator.limits import check_name
from orchestrator.projections.reach import Reach
from orchestrator.store.connection import Connection


class Forbidden(OrchestratorError):
    """The caller's token does not allow this."""


class Caller(NamedTuple):
    """A token's holder. `hash` is the token's. A session has a `csrf`, which each of its writes must repeat.

    `acts_as` is None for the server's own token and for standard input, which may act in any name. `nested`
    are the other tokens whose names begin with this one's and a slash. `until` is by the steady clock.
    """

    name: str
    scopes: Collection[str] = tokens.SCOPES
    hash: str = ""
    acts_as: Collection[str] | None = None
    nested: Collection[str] = ()
    reach: Reach | None = None
    until: float = inf
    csrf: str | None = None

    @property
    def seconds_left(self) -> float:
        return max(self.until - steady(), 0)

    def require(self, scopes: Collection[str]) -> None:
        """Refuses a caller who has none of these scopes."""
        if not any(scope in self.scopes for scope in scopes):
            needs = " or ".join(map(repr, scopes))
            raise Forbidden(f"This needs the scope {needs}, which token {self.name!r} lacks.")

    def party(self, given: str | None) -> str:
        """Gives the name to vote, bid or decide in, or refuses it."""
        if given is None or self._is_granted(check_name(given, "The name to act in")):
            return self.name if given is None else given
        raise Forbidden(
            f"Token {self.name!r} cannot act as {given!r}. Leave the name out, or use a token that has it "
            "in acts_as."
        )

    def holder(self, given: str | None) -> str:
        """Gives the name to hold a marker in, which may also be one under the token's own, or refuses it."""
        return given if given is not None and self.owns(given) else self.party(given)

    def worker(self, given: str | None) -> str:
        """Gives the name to claim tasks in. One that is not the token's is put under the token's own."""
        if given is None or self.owns(check_name(given, "A worker's name")):
            return self.name if given is None else given
        name = f"{self.name}/{given.removeprefix(f'{self.name}/')}"
        if not self.owns(name):
            raise Forbidden(f"The worker name {name!r} belongs to another token. Choose another name.")
        return name

    def owns(self, name: str) -> bool:
        """Says whether the name is the token's own, one under that, or one that it acts as."""
        return self._is_granted(name) or (
            name.startswith(f"{self.name}/")
            and not any(f"{name}/".startswith(f"{each}/") for each in self.nested)
        )

    def _is_granted(self, name: str) -> bool:
        return self.acts_as is None or name == self.name or name in self.acts_as


def stored(connection: Connection, name: str) -> Caller | None:
    """Gives the holder of the stored token of this name, which may have expired."""
    if (token := tokens.issued(connection, name)) is None:
        return None
    sagas, queues = (None if each is None else tuple(each) for each in (token.sagas, token.queues))
    return Caller(
        name,
        token.scopes,
        token.hash,
        frozenset(token.acts_as),
        list(tokens.standing(connection, f"{name}/")),
        None if sagas is None and queues is None else Reach(sagas, queues),
        inf if token.expires_us is None else steady() + (token.expires_us - connection.now_us()) / 1e6,
    )
