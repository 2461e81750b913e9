"""Competing claims on markers."""

import builtins
from collections.abc import Callable
from functools import partial

from orchestrator.coordination import arguments
from orchestrator.coordination.author import Author
from orchestrator.durations import Duration, seconds
from orchestrator.engine.coordination.markers import change
from orchestrator.limits import check_name
from orchestrator.projections import markers as queries
from orchestrator.projections.markers import Marker
from orchestrator.rules import markers
from orchestrator.rules.markers import MarkerEvent, MarkerState
from orchestrator.twins import awaitable


class Markers:
    """Who is to deal with a key. Claims stand in line, and leave the fact of that key alone."""

    def __init__(self, author: Author) -> None:
        self._author = author

    def claim(self, key: str, agent: str, *, ttl: Duration = 30) -> Marker:
        """Join the line for `ttl`, or keep your place for that much longer. Then look at `winner`."""
        with self._author.checking():
            key, agent = arguments.key(key), check_name(agent, "The agent's name")
            rule = partial(markers.claim, agent=agent, ttl=seconds(ttl, "ttl", zero=False))
        return self._change(key, rule, agent)

    def release(self, key: str, agent: str) -> Marker:
        """Leave the line. Without a claim, that changes nothing."""
        with self._author.checking():
            key, agent = arguments.key(key), check_name(agent, "The agent's name")
        return self._change(key, partial(markers.release, agent=agent), agent)

    def get(self, key: str) -> Marker:
        """The claims that stand on a key. If there are none, `winner` is None."""
        with self._author.checking():
            key = arguments.key(key)
        return self._settled([key])[0]

    def list(self, prefix: str = "", *, after: str | None = None, limit: int = 100) -> builtins.list[Marker]:
        """The claimed markers whose keys begin so, by key. `after` is the last key of the page before."""
        with self._author.checking():
            page = partial(queries.claimed, **arguments.page(prefix, after, limit))
        return self._settled(self._author.read(page))

    def count(self, prefix: str = "") -> int:
        """How many claimed markers have keys that begin so."""
        with self._author.checking():
            return self._author.read(partial(queries.count, prefix=arguments.prefix(prefix)))

    aclaim = awaitable(claim)
    arelease = awaitable(release)
    aget = awaitable(get)
    alist = awaitable(list)
    acount = awaitable(count)

    def _change(
        self, key: str, rule: Callable[[MarkerState], builtins.list[MarkerEvent]], actor: str
    ) -> Marker:
        return self._author.commit(
            lambda transaction, _: change(transaction, key, rule, self._author.sign(actor))
        )

    def _settled(self, keys: builtins.list[str]) -> builtins.list[Marker]:
        """A reader records the expiries that it finds, or a renewal on its way could make it wrong."""
        found, now_us = self._author.read(
            lambda connection: (queries.stakes(connection, keys), connection.now_us())
        )
        engine, actor = self._author.engine(), self._author.actor
        return [
            engine.commit(partial(change, key=key, rule=lambda state: [], actor=actor))
            if any(stake.until_us <= now_us for stake in stakes)
            else queries.marker(key, stakes)
            for key, stakes in found.items()
        ]
