"""Competing claims on markers."""

import builtins
from functools import partial

from orchestrator.aio import awaitable
from orchestrator.coordination import arguments, ownership
from orchestrator.coordination.caller import AS_IT_IS, MARKER, Author, by_type, release_of
from orchestrator.coordination.facts.rules import Origin
from orchestrator.coordination.markers import queries as marker_queries
from orchestrator.coordination.markers import rules as marker_rules
from orchestrator.coordination.markers.queries import Marker
from orchestrator.coordination.markers.writes import change
from orchestrator.durations import Duration, seconds
from orchestrator.engine.transaction import Transaction
from orchestrator.events.types import Owned
from orchestrator.limits import check_name
from orchestrator.queries import delegation

_MARKERS = by_type(list[Marker])


class Markers:
    """Who is to deal with a key. Claims stand in line, and leave the fact of that key alone."""

    def __init__(self, author: Author) -> None:
        self._author = author

    def claim(self, key: str, agent: str, *, ttl: Duration = 30, detach: bool = False) -> Marker:
        """Join the line for `ttl`, or keep your place for that much longer. Then look at `winner`.

        A step's claim lasts until the step is done, and is released if it is undone, unless you `detach` it.
        """
        author = self._author
        with author.checking():
            key, agent = arguments.key(key), check_name(agent, "The agent's name")
            rule = partial(marker_rules.claim, agent=agent, ttl=seconds(ttl, "ttl", zero=False))

        def job(transaction: Transaction, origin: Origin) -> Marker:
            holder = None if detach or origin.run is None else (origin.run, origin.task or 0)
            marker = change(transaction, key, partial(rule, holder=holder), author.sign(agent))
            if holder is not None:
                sequence = next(each.sequence for each in marker.claims if each.agent == agent)
                ownership.take(transaction, origin, Owned(kind="marker", id=key, sequence=sequence))
            return marker

        return author.claim(key, agent, job)

    def release(self, key: str, agent: str) -> Marker:
        """Leave the line. Without a claim, that changes nothing."""
        with self._author.checking():
            key, agent = arguments.key(key), check_name(agent, "The agent's name")
        rule, actor = partial(marker_rules.release, agent=agent), self._author.sign(agent)
        return self._author.request(
            release_of(key, agent),
            lambda transaction, _: change(transaction, key, rule, actor),
            MARKER,
            is_new=False,
        )

    def get(self, key: str) -> Marker:
        """The claims that stand on a key. If there are none, `winner` is None."""
        with self._author.checking():
            key = arguments.key(key)
        return self._author.answer(("marker", key), lambda: self._settled([key])[0], MARKER)

    def list(self, prefix: str = "", *, after: str | None = None, limit: int = 100) -> builtins.list[Marker]:
        """The claimed markers whose keys begin so, by key. `after` is the last key of the page before."""
        author = self._author
        with author.checking():
            page = arguments.page(prefix, after, limit)
        query = partial(marker_queries.claimed, **page)
        return author.answer(("markers", page), lambda: self._settled(author.read(query)), _MARKERS)

    def count(self, prefix: str = "") -> int:
        """How many claimed markers have keys that begin so."""
        with self._author.checking():
            query = partial(marker_queries.count, prefix=arguments.prefix(prefix))
        count: int = self._author.answer(("claimed", prefix), partial(self._author.read, query), AS_IT_IS)
        return count

    aclaim = awaitable(claim)
    arelease = awaitable(release)
    aget = awaitable(get)
    alist = awaitable(list)
    acount = awaitable(count)

    def _settled(self, keys: builtins.list[str]) -> builtins.list[Marker]:
        """A reader records the expiries that it finds, or a renewal on its way could make it wrong."""
        found, now_us = self._author.read(
            lambda connection: (marker_queries.stakes(connection, keys), connection.now_us())
        )
        engine, actor = self._author.engine(), self._author.actor
        settled = [
            engine.commit(partial(change, key=key, rule=lambda state: [], actor=actor))
            if any(stake.is_overdue(now_us) for stake in stakes)
            else marker_queries.marker(key, stakes)
            for key, stakes in found.items()
        ]
        return self._author.read(partial(delegation.of_markers, markers=settled))
