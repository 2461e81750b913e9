"""This module defines `Markers`, the public interface for markers (keys that agents compete for)."""

import builtins
from functools import partial

from orchestrator.async_wrappers import awaitable
from orchestrator.coordination import arguments, owned_resources
from orchestrator.coordination.facts.rules import Origin
from orchestrator.coordination.markers import queries as marker_queries
from orchestrator.coordination.markers import rules as marker_rules
from orchestrator.coordination.markers.queries import Marker
from orchestrator.coordination.markers.writes import change
from orchestrator.coordination.requester import (
    JSON_CODEC,
    MARKER_CODEC,
    Requester,
    codec_for_type,
    release_stem,
)
from orchestrator.durations import Duration, seconds
from orchestrator.engine.transaction import Transaction
from orchestrator.events.types import Owned
from orchestrator.limits import check_name
from orchestrator.queries.delegated_claims import marker_claim_actors

_MARKER_LIST_CODEC = codec_for_type(list[Marker])


class Markers:
    """`Markers` chooses one of several competing agents to handle a key, such as an order's id.

    Get it from `app.markers`, or in a step from `ctx.markers`.

    The agents' claims on a key are ordered by arrival, and the first claim wins. They do not affect a fact (a
    shared value) with the same key.
    """

    def __init__(self, requester: Requester) -> None:
        self._requester = requester

    def claim(self, key: str, agent: str, *, ttl: Duration = 30, detach: bool = False) -> Marker:
        """Claims `key` for `agent`, in competition with other agents. The earliest active claim wins.

        The call does not wait, so check whether `winner` in the result is your agent. The claim lasts for
        `ttl`. Claiming again renews it for that long from now, and keeps its place in the order.

        A claim that a step makes does not expire before the step has finished, and is released if the step is
        undone, unless you pass `detach`.
        """
        requester = self._requester
        with requester.checking():
            key, agent = arguments.key(key), check_name(agent, "The agent's name")
            rule = partial(marker_rules.claim, agent=agent, ttl=seconds(ttl, "ttl", zero=False))

        def job(transaction: Transaction, origin: Origin) -> Marker:
            holder = None if detach or origin.run is None else (origin.run, origin.task or 0)
            marker = change(transaction, key, partial(rule, holder=holder), requester.actor_for(agent))
            if holder is not None:
                sequence = next(each.sequence for each in marker.claims if each.agent == agent)
                owned_resources.take(transaction, origin, Owned(kind="marker", id=key, sequence=sequence))
            return marker

        return requester.claim(key, agent, job)

    def release(self, key: str, agent: str) -> Marker:
        """Withdraws an agent's claim on a contested key. If the agent has no claim, nothing changes."""
        with self._requester.checking():
            key, agent = arguments.key(key), check_name(agent, "The agent's name")
        rule, actor = partial(marker_rules.release, agent=agent), self._requester.actor_for(agent)
        return self._requester.request(
            release_stem(key, agent),
            lambda transaction, _: change(transaction, key, rule, actor),
            MARKER_CODEC,
            is_new=False,
        )

    def get(self, key: str) -> Marker:
        """Returns the agents' active claims on a key, and the `winner`, which is None without a claim."""
        with self._requester.checking():
            key = arguments.key(key)
        return self._requester.answer(("marker", key), lambda: self._read_current([key])[0], MARKER_CODEC)

    def list(self, prefix: str = "", *, after: str | None = None, limit: int = 100) -> builtins.list[Marker]:
        """Returns the markers (keys that agents compete for) that are claimed and begin with `prefix`.

        They are in the order of their keys. To get the next page, pass the last key of the previous page as
        `after`.
        """
        requester = self._requester
        with requester.checking():
            page = arguments.page(prefix, after, limit)
        query = partial(marker_queries.claimed_keys, **page)
        return requester.answer(
            ("markers", page), lambda: self._read_current(requester.read(query)), _MARKER_LIST_CODEC
        )

    def count(self, prefix: str = "") -> int:
        """Counts the markers (keys that agents compete for) that are claimed and begin with `prefix`."""
        with self._requester.checking():
            query = partial(marker_queries.count, prefix=arguments.prefix(prefix))
        count: int = self._requester.answer(
            ("claimed", prefix), partial(self._requester.read, query), JSON_CODEC
        )
        return count

    aclaim = awaitable(claim)
    arelease = awaitable(release)
    aget = awaitable(get)
    alist = awaitable(list)
    acount = awaitable(count)

    def _read_current(self, keys: builtins.list[str]) -> builtins.list[Marker]:
        """Reads markers (keys that agents compete for), and first records the expiry of any overdue claim.

        Otherwise a renewal that was about to commit could revive a claim that the reader had seen as expired.
        """
        found, now_us = self._requester.read(
            lambda connection: (marker_queries.active_claims(connection, keys), connection.now_us())
        )
        engine, actor = self._requester.engine(), self._requester.actor
        markers = [
            engine.commit(partial(change, key=key, rule=lambda state: [], actor=actor))
            if any(claim.is_overdue(now_us) for claim in claims)
            else marker_queries.marker_of(key, claims)
            for key, claims in found.items()
        ]
        actors = self._requester.read(partial(marker_claim_actors, keys=keys))
        return [marker_queries.with_via(marker, actors) for marker in markers]
