"""Versioned facts."""

import builtins
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

from orchestrator.aio import Waiting, await_on, awaitable, block_on, polling
from orchestrator.backoff import Backoff, retry
from orchestrator.coordination import arguments
from orchestrator.coordination.caller import AS_IT_IS, AnswerCodec, Author, Job, Written
from orchestrator.coordination.facts import queries as fact_queries
from orchestrator.coordination.facts import writes as fact_writes
from orchestrator.coordination.facts.rules import FactValue, Origin
from orchestrator.durations import Duration, timeout_or_none
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict, InvalidInput, shown
from orchestrator.limits import MAX_COUNT, MAX_PAGE, check_int
from orchestrator.rules.derived_keys import digest
from orchestrator.rules.lanes import brief
from orchestrator.saga.fact import Fact
from orchestrator.store.connection import Connection
from orchestrator.store.database import LOCK_WAIT_S

# A loser that paused for longer would starve beside writers that never do.
_LONGEST_PAUSE_S = 0.05


class _Stale(Exception):
    """A write has lost, as opposed to a `Conflict` that the user's function raises."""


class Facts:
    """Shared values by key. A write carries the version that was read, and loses if that is old."""

    def __init__(self, author: Author) -> None:
        self._author = author

    def get(self, key: str) -> Fact:
        """A fact's latest version. One that was never written has the value None, at version 0."""
        [fact] = self.get_many([key]).values()
        return fact

    def get_many(self, keys: Iterable[str]) -> dict[str, Fact]:
        """Several facts by key, as they all were at one moment."""
        with self._author.checking():
            keys = arguments.keys(keys)
        found = self._read(
            "get", lambda connection, keys: [*fact_queries.latest(connection, keys).values()], keys=keys
        )
        return {fact.key: fact for fact in found}

    def put(self, key: str, value: Any, *, expected_version: int, by: str | None = None) -> Fact:
        """Write a fact, if it is still at `expected_version`, and give its new version.

        A `Conflict` has the fact as it is now, in `current`.
        """
        with self._author.checking():
            key = arguments.key(key)
        try:
            return self.put_many({key: value}, expect={key: expected_version}, by=by)[key]
        except Conflict as conflict:
            conflict.current = conflict.current[key]
            raise

    def put_many(
        self, values: Mapping[str, Any], *, expect: Mapping[str, int], by: str | None = None
    ) -> dict[str, Fact]:
        """Write several facts: all or none.

        `expect` has the version that was read of each, and of any others that they rest on. A `Conflict` has
        all of those as they are now, by key.
        """
        author, (job, stored, versions) = self._author, self._prepare(values, expect, by)
        stem, by_content = f"put {brief(' '.join(sorted(stored)))}", f"put {digest(stored, versions, by)}"
        asked = {key: each.stored for key, each in stored.items()}
        with author.decoding_conflicts():
            return author.decode_all(author.put(stem, asked, by_content, partial(author.write, job)))

    def update(
        self, key: str, fn: Callable[[Any], Any], *, by: str | None = None, name: str | None = None
    ) -> Fact:
        """Write `fn(value)`, reading and calling again after each conflict. A step does so exactly once."""
        with self._author.checking():
            key, fn = arguments.key(key), arguments.function(fn)

        def change(values: dict[str, Any]) -> dict[str, Any]:
            before = deepcopy(values[key])
            if (value := fn(values[key])) is None and values[key] != before:
                with self._author.checking():
                    raise InvalidInput(
                        f"The update of fact {key!r} changed its value in place. Return it too."
                    )
            return {key: value}

        return self._update([key], change, by, name, fn)[key]

    def update_many(
        self,
        keys: Iterable[str],
        fn: Callable[[dict[str, Any]], Mapping[str, Any]],
        *,
        by: str | None = None,
        name: str | None = None,
    ) -> dict[str, Fact]:
        """`update` for several facts at once. `fn` gets their values by key, and gives those to write."""
        with self._author.checking():
            keys, fn = arguments.keys(keys), arguments.function(fn)
        return self._update(keys, fn, by, name, fn)

    def _update(
        self,
        keys: builtins.list[str],
        fn: Callable[[dict[str, Any]], Mapping[str, Any]],
        by: str | None,
        name: str | None,
        given: object,
    ) -> dict[str, Fact]:
        def attempt() -> Written:
            read = self._author.decode_all(self._author.read(partial(fact_queries.latest, keys=keys)))
            values = fn({key: fact.value for key, fact in read.items()})
            job, *_ = self._prepare(values, {key: fact.version for key, fact in read.items()}, by)
            try:
                return self._author.write(job)
            except Conflict as conflict:
                raise _Stale from conflict

        def insist() -> Written:
            try:
                return retry(attempt, _Stale, Backoff(LOCK_WAIT_S, longest_s=_LONGEST_PAUSE_S))
            except _Stale as stale:
                current = self.get_many(keys)
                raise Conflict(f"Others kept writing first. {stale.__cause__}", current) from None

        return self._author.decode_all(
            self._author.update(f"update {brief(' '.join(sorted(keys)))}", name, given, insist)
        )

    def history(self, key: str, *, after_version: int = 0, limit: int = MAX_PAGE) -> builtins.list[Fact]:
        """A fact's versions, oldest first."""
        with self._author.checking():
            key, after = arguments.key(key), check_int(after_version, "after_version", 0, MAX_COUNT)
            limit = arguments.limit(limit)
        return self._read("history", fact_queries.history, key=key, after_version=after, limit=limit)

    def list(self, prefix: str = "", *, after: str | None = None, limit: int = 100) -> builtins.list[Fact]:
        """The facts whose keys begin so, by key. `after` is the last key of the page before."""
        with self._author.checking():
            page = arguments.page(prefix, after, limit)
        return self._read("list", fact_queries.listed, **page)

    def count(self, prefix: str = "") -> int:
        """How many facts have keys that begin so."""
        with self._author.checking():
            query = partial(fact_queries.count, prefix=arguments.prefix(prefix))
        count: int = self._author.answer(("count", prefix), partial(self._author.read, query), AS_IT_IS)
        return count

    def wait(self, key: str, after_version: int = 0, timeout: Duration | None = None) -> Fact:
        """Block until the fact is past this version, or raise `TimeoutError`. A step has `wait_for_fact`."""
        return block_on(self._wait(key, after_version, timeout))

    async def await_change(self, key: str, after_version: int = 0, timeout: Duration | None = None) -> Fact:
        """The awaitable twin of `wait`."""
        return await await_on(self._wait(key, after_version, timeout))

    aget = awaitable(get)
    aget_many = awaitable(get_many)
    aput = awaitable(put)
    aput_many = awaitable(put_many)
    aupdate = awaitable(update)
    aupdate_many = awaitable(update_many)
    ahistory = awaitable(history)
    alist = awaitable(list)
    acount = awaitable(count)

    def _read(
        self, word: str, query: Callable[..., builtins.list[Fact]], **given: Any
    ) -> builtins.list[Fact]:
        """A step stores only the keys and versions that it has read, since a version never changes."""
        author = self._author

        def load(read: builtins.list[tuple[str, int]], connection: Connection) -> builtins.list[Fact]:
            return [fact_queries.at_version(connection, key, version) for key, version in read]

        stored = AnswerCodec[builtins.list[Fact]](
            lambda found: [[fact.key, fact.version] for fact in found],
            lambda read: author.read(partial(load, read)),
        )
        found = author.answer((word, given), partial(author.read, partial(query, **given)), stored)
        return [*map(author.decode, found)]

    def _prepare(
        self, values: object, expect: object, by: str | None
    ) -> tuple[Job[Written], dict[str, FactValue], dict[str, int]]:
        author = self._author
        with author.checking():
            if not isinstance(values, Mapping):
                raise InvalidInput(
                    f"The facts to write must be a mapping of keys to values, not {shown(values)}."
                )
            versions, actor = arguments.versions(expect), author.name_or_own(by)
            stored = {
                key: author.types.encode(key, value, author.max_value_bytes)
                for key, value in zip(arguments.keys(values), values.values(), strict=True)
            }
            if unread := stored.keys() - versions.keys():
                raise InvalidInput(f"Fact {min(unread)!r} is to be written, but its version is not given.")

        def job(transaction: Transaction, origin: Origin) -> Written:
            return fact_writes.put(transaction, origin._replace(actor=actor), stored, versions)

        return job, stored, versions

    def _wait(self, key: str, after_version: int, timeout: Duration | None) -> Waiting[Fact]:
        self._author.refuse_blocking("ctx.facts.wait", "ctx.wait_for_fact")
        after_version = check_int(after_version, "after_version", 0, MAX_COUNT)
        return polling(
            lambda: fact if (fact := self.get(key)).version > after_version else None,
            timeout_or_none(timeout),
            lambda: f"Fact {key!r} has not passed version {after_version}.",
        )
