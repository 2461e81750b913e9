"""A step as the author of facts, markers and decisions."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any, TypeVar

from orchestrator.coordination.author import MARKER, Author, Job, Stored, Written, release_of
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import Conflict, OrchestratorError
from orchestrator.events.types import Effect
from orchestrator.projections.facts import at_versions
from orchestrator.projections.markers import Marker
from orchestrator.rules.basics import require_claim, require_leave
from orchestrator.rules.commands import Checkpoint
from orchestrator.rules.decisions.commands import Read
from orchestrator.rules.facts import Origin
from orchestrator.rules.keys import digest
from orchestrator.rules.passes import CLAIM
from orchestrator.rules.state import Memo
from orchestrator.running import Asked
from orchestrator.saga.fact import Fact
from orchestrator.workers.context import flows, format_1
from orchestrator.workers.context.calling import Calling
from orchestrator.workers.context.functions import code_of, likeness_of
from orchestrator.workers.context.outcomes import checking, misuse
from orchestrator.workers.context.record import FINALLY, Call
from orchestrator.workers.context.values import decode

T = TypeVar("T")


class StepAuthor(Author):
    """Each write checks the attempt's claim, under its run's lock and in the write's own commit."""

    def __init__(self, context: Calling) -> None:
        host = context._runner.host
        super().__init__(lambda: host.engine, context.worker, host.fact_types, host.max_value_bytes)
        self.reading = Read(context.run_id, context.step)
        self._context, self._record = context, context._record
        self._has_won: dict[str, bool] = {}
        self._has_forgotten = any(memo.forgotten for memo in self._record.memos.copy().values())
        self._old_puts = format_1.puts_in(self._record.memos.copy())

    def checking(self) -> AbstractContextManager[None]:
        return checking()

    def refuse_blocking(self, call: str, instead: str) -> None:
        raise misuse(f"{call} would hold this step's slot while it waits. Use {instead}.")

    def decode(self, stored: Fact) -> Fact:
        fact: Fact = decode(lambda fact, _: self.types.decode(fact), stored, f"Fact {stored.key!r}")
        return fact

    def answer(self, question: tuple[Any, ...], get: Callable[[], T], stored: Stored[T]) -> T:
        return self._context._answer(f"{question[0]} {digest(*question)[:12]}", get, *stored)

    def claim(self, key: str, agent: str, job: Job[Marker]) -> Marker:
        record = self._record
        name = record.next_name(f"{CLAIM}{digest(key, agent)[:12]}{record.path()}")
        # Any but the first only renews it, and a step may do that as often as it takes.
        if name not in record.answers and name.endswith(" 1"):
            record.check_effect(f"the claim of {key!r}")
        if name in record.answers and record.answers[name].value is not None:
            marker = MARKER.load(record.answers[name].value)
        else:
            record.note(name, MARKER.store(marker := self.commit(job)))
        # A claim that was lost before this one stays lost, with what the step did about that.
        release = release_of(key, agent)
        earlier = record.claims.get(release, []) if self._has_won.get(release) else []
        record.claims[release], self._has_won[release] = [*earlier, name], marker.winner == agent
        return marker

    def commit(self, job: Job[T], *, has_effect: bool = True) -> T:
        self._admit(has_effect)
        return self._context._commit(
            lambda transaction: job(transaction, self._origin(transaction, is_new=has_effect))
        )

    def has_made(self, stem: str) -> bool:
        return any(name.startswith(stem) for name in self._record.memos.copy())

    def request(
        self,
        stem: str,
        job: Job[T | OrchestratorError],
        stored: Stored[T],
        *,
        asked: Any = None,
        is_new: bool = True,
    ) -> T:
        self._admit(has_effect=True)
        with self._record.numbering(stem) as name, self._context._calling(name, "checkpoint") as call:
            if asked is not None:
                self._record.compare(call, Asked(asked))
            if call.memo is not None:
                return stored.load(call.memo.value)
            self._context._check_order(call)
            return self._commit_call(call, job, stored, "request", is_new=is_new)

    def put(self, stem: str, values: Any, by_content: str, attempt: Callable[[], Written]) -> Written:
        record, old = self._record, self._old_puts
        if old and (
            found := by_content
            if by_content in old
            else format_1.put_before_a_wait(record.memos.copy(), old, values, record.used)
        ):
            old.remove(found)
            return self._written.load(record.memos[found].value)
        try:
            with self._context._numbering(stem, values) as (name, is_compared):
                return self._once(name, attempt, values, is_compared=is_compared)
        except Conflict as conflict:
            if not hasattr(conflict, "current"):
                conflict.current = self._written.load(dict(vars(conflict)["versions"]))
            raise

    def update(self, stem: str, name: str | None, fn: object, attempt: Callable[[], Written]) -> Written:
        record = self._record
        # Format 1 numbered all the updates of a key alike.
        is_old = format_1.is_write(record.memos.get(f"{stem} 1"))
        path, asked = "" if is_old else record.path(), code_of(fn)
        likeness = partial(likeness_of, fn, flows.caller().flow)
        if not (is_old or record.is_main()):
            stem = f"{stem} {likeness()[:12]}"
        if path not in ("", FINALLY):
            asked = likeness()
        with record.numbering(stem, name, asked, path, may_differ=bool(path)) as numbered:
            written = self._once(numbered, attempt, asked=asked)
        if name is not None:
            self._record.named()
        return written

    def _once(
        self,
        name: str,
        attempt: Callable[[], Written],
        values: Any = None,
        asked: str = "",
        *,
        is_compared: bool = True,
    ) -> Written:
        with self._context._calling(name, "checkpoint") as call:
            call.asked = asked
            if values is not None:
                self._record.compare(
                    call, Asked(values, partial(self._values_in, call.memo)), strictly=is_compared
                )
            if call.memo is not None:
                return self._written.load(call.memo.value)
            self._context._check_order(call)
            try:
                return attempt()
            except Conflict as conflict:
                # If the step catches it, this is how a later pass gets the same facts.
                with suppress(AttributeError):
                    vars(conflict)["versions"] = [*map(list, self._written.store(conflict.current).items())]
                raise

    def write(self, job: Job[Written]) -> Written:
        self._admit(has_effect=True)
        # It may rest on a read from before the write with which a failed attempt reported that.
        call, replaces = self._record.scope, self._has_forgotten
        return self._commit_call(
            call,
            lambda transaction, origin: job(transaction, origin._replace(replaces_own=replaces)),
            self._written,
            "write",
        )

    @property
    def _written(self) -> Stored[Written]:
        return Stored(
            lambda written: {key: fact.version for key, fact in written.items()},
            lambda versions: self.read(partial(at_versions, versions=versions)),
        )

    def _values_in(self, memo: Memo | None) -> dict[str, Any] | None:
        return memo and {key: fact.value for key, fact in self._written.load(memo.value).items()}

    def _commit_call(
        self,
        call: Call,
        job: Job[T | OrchestratorError],
        stored: Stored[T],
        effect: Effect,
        *,
        is_new: bool = True,
    ) -> T:
        """A refusal that the job gives is raised after the commit, which keeps what else the job did."""
        grant = self._context._grant

        def once(transaction: Transaction) -> tuple[Memo | None, Callable[[], T | OrchestratorError]]:
            stream = transaction.get(grant.stream)
            task = stream.state.tasks[grant.task.id]
            # An earlier try has committed, though its answer was lost.
            if memo := (task.memos or {}).get(call.name):
                return memo, partial(stored.load, memo.value)
            outcome = job(transaction, self._origin(transaction, is_new=is_new))
            if not isinstance(outcome, OrchestratorError):
                value, trace = stored.store(outcome), call.trace()
                command = Checkpoint(task.id, grant.fence, call.name, value, (), trace, effect)
                transaction.execute(stream, command, self.actor)
            return (task.memos or {}).get(call.name), lambda: outcome

        memo, give = self._context._commit(once)
        if memo is not None:
            self._record.stored(call, memo)
        if isinstance(outcome := give(), OrchestratorError):
            raise outcome
        return outcome

    def _admit(self, has_effect: bool) -> None:
        self._context._require_going("ctx.facts, ctx.markers or ctx.decisions")
        if has_effect:
            self._context._require_effects("facts, ctx.markers or ctx.decisions to write")

    def _origin(self, transaction: Transaction, *, is_new: bool) -> Origin:
        """What `is_new` is refused after a cancel."""
        grant = self._context._grant
        stream = transaction.get(grant.stream)
        transaction.catch_up(stream, self.actor)
        task = stream.state.tasks[grant.task.id]
        (require_leave if is_new else require_claim)(stream.state, task, grant.fence, transaction.now_us)
        source = (transaction.peek(stream.root) or stream).state.source
        depth = source.depth if source else 0
        return Origin(self.actor, stream.state.id, task.node.name, task.id, depth, task.role == "hook")
