"""This module defines `Facts`, the public interface for reading and writing shared, versioned values."""

import builtins
from collections.abc import Callable, Iterable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

from orchestrator.async_wrappers import Waiting, await_on, awaitable, block_on, polling
from orchestrator.backoff import Backoff, retry
from orchestrator.coordination import arguments
from orchestrator.coordination.facts import queries as fact_queries
from orchestrator.coordination.facts import writes as fact_writes
from orchestrator.coordination.facts.rules import Origin
from orchestrator.coordination.requester import JSON_CODEC, AnswerCodec, FactsByKey, Job, Requester
from orchestrator.durations import Duration, timeout_or_none
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict, InvalidInput, short_repr
from orchestrator.limits import MAX_COUNT, MAX_PAGE, check_int
from orchestrator.rules.lanes import shorten
from orchestrator.rules.seeds_and_hashes import digest
from orchestrator.saga.fact import Fact, FactValue
from orchestrator.store.connection import Connection
from orchestrator.store.database import LOCK_WAIT_S

# An update that paused for longer after a conflict would be starved by writers that never pause.
_LONGEST_PAUSE_S = 0.05


class _WriteConflict(Exception):
    """This error means that another writer changed a shared value first, so the update must be retried.

    It is separate from `Conflict`, which the user's update function may raise itself.
    """


class Facts:
    """`Facts` reads and writes facts: shared values, each with a key and a version.

    Get it from `app.facts`, or in a step from `ctx.facts`. Each write names the version that the writer read,
    and fails if the fact has changed since that version.
    """

    def __init__(self, requester: Requester) -> None:
        self._requester = requester

    def get(self, key: str) -> Fact:
        """Returns the latest version of a fact (a shared value).

        A fact that was never written has the value None, at version 0.
        """
        [fact] = self.get_many([key]).values()
        return fact

    def get_many(self, keys: Iterable[str]) -> dict[str, Fact]:
        """Returns several facts (shared values) by key, as they all were at one moment."""
        with self._requester.checking():
            keys = arguments.keys(keys)
        found = self._read(
            "get", lambda connection, keys: [*fact_queries.latest(connection, keys).values()], keys=keys
        )
        return {fact.key: fact for fact in found}

    def put(self, key: str, value: Any, *, expected_version: int, by: str | None = None) -> Fact:
        """Writes a fact (a shared value) if it is still at `expected_version`, and returns the new version.

        Otherwise the call raises `Conflict`, whose `current` attribute has the fact as it is now.
        """
        with self._requester.checking():
            key = arguments.key(key)
        try:
            return self.put_many({key: value}, expect={key: expected_version}, by=by)[key]
        except Conflict as conflict:
            conflict.current = conflict.current[key]
            raise

    def put_many(
        self, values: Mapping[str, Any], *, expect: Mapping[str, int], by: str | None = None
    ) -> dict[str, Fact]:
        """Writes several facts (shared values), either all of them or none.

        `expect` has the version that you read of each fact to write, and of any other facts that the new
        values depend on. If any of these facts has changed, the call raises `Conflict`, whose `current`
        attribute has all the facts in `expect` as they are now, by key.
        """
        requester, (job, stored, versions) = self._requester, self._prepare(values, expect, by)
        stem, by_content = f"put {shorten(' '.join(sorted(stored)))}", f"put {digest(stored, versions, by)}"
        asked = {key: each.stored for key, each in stored.items()}
        with requester.decoding_conflicts():
            return requester.decode_all(requester.put(stem, asked, by_content, partial(requester.write, job)))

    def update(
        self, key: str, fn: Callable[[Any], Any], *, by: str | None = None, name: str | None = None
    ) -> Fact:
        """Replaces the value of a fact (a shared, versioned value) with `fn(value)`.

        If another writer gets there first, it reads the fact and calls `fn` again. In a step, the update
        takes effect exactly once, however often the step runs.
        """
        with self._requester.checking():
            key, fn = arguments.key(key), arguments.function(fn)

        def change(values: dict[str, Any]) -> dict[str, Any]:
            before = deepcopy(values[key])
            if (value := fn(values[key])) is None and values[key] != before:
                with self._requester.checking():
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
        """Updates several facts (shared values) atomically, as `update` does for a single fact.

        `fn` receives the facts' values by key, and returns the values to write by key.
        """
        with self._requester.checking():
            keys, fn = arguments.keys(keys), arguments.function(fn)
        return self._update(keys, fn, by, name, fn)

    def _update(
        self,
        keys: builtins.list[str],
        fn: Callable[[dict[str, Any]], Mapping[str, Any]],
        by: str | None,
        name: str | None,
        user_fn: object,
    ) -> dict[str, Fact]:
        def attempt() -> FactsByKey:
            read = self._requester.decode_all(self._requester.read(partial(fact_queries.latest, keys=keys)))
            values = fn({key: fact.value for key, fact in read.items()})
            job, *_ = self._prepare(values, {key: fact.version for key, fact in read.items()}, by)
            try:
                return self._requester.write(job)
            except Conflict as conflict:
                raise _WriteConflict from conflict

        def retry_until_written() -> FactsByKey:
            try:
                return retry(attempt, _WriteConflict, Backoff(LOCK_WAIT_S, longest_s=_LONGEST_PAUSE_S))
            except _WriteConflict as stale:
                current = self.get_many(keys)
                raise Conflict(f"Others kept writing first. {stale.__cause__}", current) from None

        return self._requester.decode_all(
            self._requester.update(
                f"update {shorten(' '.join(sorted(keys)))}", name, user_fn, retry_until_written
            )
        )

    def history(self, key: str, *, after_version: int = 0, limit: int = MAX_PAGE) -> builtins.list[Fact]:
        """Returns the versions of a fact (a shared value), oldest first."""
        with self._requester.checking():
            key, after = arguments.key(key), check_int(after_version, "after_version", 0, MAX_COUNT)
            limit = arguments.limit(limit)
        return self._read("history", fact_queries.history, key=key, after_version=after, limit=limit)

    def list(self, prefix: str = "", *, after: str | None = None, limit: int = 100) -> builtins.list[Fact]:
        """Returns the facts (shared values) whose keys begin with `prefix`, in the order of their keys.

        To get the next page, pass the last key of the previous page as `after`.
        """
        with self._requester.checking():
            page = arguments.page(prefix, after, limit)
        return self._read("list", fact_queries.list_by_prefix, **page)

    def count(self, prefix: str = "") -> int:
        """Returns the number of facts (shared values) whose keys begin with `prefix`."""
        with self._requester.checking():
            query = partial(fact_queries.count, prefix=arguments.prefix(prefix))
        count: int = self._requester.answer(
            ("count", prefix), partial(self._requester.read, query), JSON_CODEC
        )
        return count

    def wait(self, key: str, after_version: int = 0, timeout: Duration | None = None) -> Fact:
        """Blocks until a fact (a shared value) has a version above `after_version`, and returns the fact.

        Raises `TimeoutError` after `timeout`. In a step, use `ctx.wait_for_fact` instead.
        """
        return block_on(self._wait(key, after_version, timeout))

    async def await_change(self, key: str, after_version: int = 0, timeout: Duration | None = None) -> Fact:
        """This is the async counterpart of `wait`."""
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
        self, kind: str, query: Callable[..., builtins.list[Fact]], **query_arguments: Any
    ) -> builtins.list[Fact]:
        """Runs a query for facts (shared, versioned values).

        A step stores only their keys and versions for replay, because the value at a version never changes.
        """
        requester = self._requester

        def load(read: builtins.list[tuple[str, int]], connection: Connection) -> builtins.list[Fact]:
            return [fact_queries.at_version(connection, key, version) for key, version in read]

        stored = AnswerCodec[builtins.list[Fact]](
            lambda found: [[fact.key, fact.version] for fact in found],
            lambda read: requester.read(partial(load, read)),
        )
        found = requester.answer(
            (kind, query_arguments), partial(requester.read, partial(query, **query_arguments)), stored
        )
        return [*map(requester.decode, found)]

    def _prepare(
        self, values: object, expect: object, by: str | None
    ) -> tuple[Job[FactsByKey], dict[str, FactValue], dict[str, int]]:
        """Checks the arguments of a write to shared values.

        Returns the function that performs the write, the encoded values, and the expected versions.
        """
        requester = self._requester
        with requester.checking():
            if not isinstance(values, Mapping):
                raise InvalidInput(
                    f"The facts to write must be a mapping of keys to values, not {short_repr(values)}."
                )
            versions, actor = arguments.versions(expect), requester.actor_or_default(by)
            stored = {
                key: requester.types.encode(key, value, requester.max_value_bytes)
                for key, value in zip(arguments.keys(values), values.values(), strict=True)
            }
            if unread := stored.keys() - versions.keys():
                raise InvalidInput(f"Fact {min(unread)!r} is to be written, but its version is not given.")

        def job(transaction: Transaction, origin: Origin) -> FactsByKey:
            return fact_writes.put(transaction, origin._replace(actor=actor), stored, versions)

        return job, stored, versions

    def _wait(self, key: str, after_version: int, timeout: Duration | None) -> Waiting[Fact]:
        self._requester.refuse_blocking("ctx.facts.wait", "ctx.wait_for_fact")
        after_version = check_int(after_version, "after_version", 0, MAX_COUNT)
        return polling(
            lambda: fact if (fact := self.get(key)).version > after_version else None,
            timeout_or_none(timeout),
            lambda: f"Fact {key!r} has not passed version {after_version}.",
        )
