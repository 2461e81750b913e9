"""A handle on one decision."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from decimal import Decimal
from functools import partial
from typing import Any

from orchestrator.coordination import arguments
from orchestrator.coordination.author import AS_IT_IS, Author, Stored, by_type
from orchestrator.durations import Duration, timeout_or_none
from orchestrator.engine.coordination import decisions
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, OrchestratorError
from orchestrator.events.envelope import DECISION_PREFIX
from orchestrator.limits import MAX_COUNT, check_int, check_name, check_text, version_or_none
from orchestrator.projections.decisions import queries
from orchestrator.projections.decisions.explaining import Remark, explain
from orchestrator.projections.decisions.status import DecisionStatus, status_of
from orchestrator.rules.decisions import auction
from orchestrator.rules.decisions.commands import Bid, Cast, Command, Decline, Override, Propose
from orchestrator.rules.facts import Origin
from orchestrator.rules.keys import digest
from orchestrator.store import reminders
from orchestrator.store.connection import Connection
from orchestrator.twins import Waiting, await_on, awaitable, block_on, polling

# The names that `bid` has other uses for.
NOT_OFFERS = {"self", "bidder", "reason"}


class Decision:
    """A handle on one decision. Saying the same again changes nothing, even after the close.

    A late ballot, bid or proposal is not counted. In a step that is no error, and elsewhere it is `Refused`.
    """

    def __init__(self, author: Author, id: str) -> None:
        self.id = id
        self._author = author

    def __repr__(self) -> str:
        return f"Decision({self.id!r})"

    def cast(
        self, voter: str, choice: Any, *, reason: str = "", proposal: Any = None, term: int | None = None
    ) -> None:
        """Cast a ballot. With `term`, it is late once that term is over.

        In a consensus, `choice` is True, for `proposal` or else the first, or False, for none of them.
        """
        with self._author.checking():
            voter = check_name(voter, "The voter's name")
            command = Cast(
                voter,
                arguments.choice(choice, f"The choice of {voter!r}"),
                check_text(reason, "reason"),
                None if proposal is None else arguments.choice(proposal, "The proposal"),
                None if term is None else check_int(term, "term", 1, MAX_COUNT),
            )
        self._send(command, voter)

    def propose(self, by: str, proposal: Any, *, reason: str = "") -> None:
        """A member of a consensus puts up a rival. That casts no ballot."""
        with self._author.checking():
            by, proposal = check_name(by, "The member's name"), arguments.choice(proposal, "The proposal")
            command = Propose(by, proposal, check_text(reason, "reason"))
        self._send(command, by)

    def bid(self, bidder: str, cost: float | Decimal, **offers: Any) -> None:
        """One sealed bid a round. An offer is a number, a flag or text. `reason=` says why."""
        reason = offers.pop("reason", "")
        self._bid(bidder, cost, offers, reason)

    def decline(self, bidder: str, *, reason: str = "") -> None:
        """The winner of an auction gives the award up, and it passes to the runner-up."""
        with self._author.checking():
            command = Decline(check_name(bidder, "The bidder's name"), check_text(reason, "reason"))
        self._send(command, command.bidder)

    def override(self, by: str, choice: Any, *, reason: str, expected_version: int | None = None) -> None:
        """Set the outcome, as an authority. Earlier authorities outrank later ones.

        In an auction, `choice` names a bidder. It is refused once a step has read the outcome.
        """
        with self._author.checking():
            by, reason = (
                check_name(by, "The authority's name"),
                check_text(reason, "The reason for an override"),
            )
            if not reason.strip():
                raise InvalidInput(f"The override by {by!r} needs a reason, which is kept in the log.")
            choice = arguments.choice(choice, f"The choice of {by!r}")
            command = Override(by, choice, reason, version_or_none(expected_version))
        self._send(command, by)

    def status(self) -> DecisionStatus:
        """How it stands. Whoever first finds it overdue closes it, so all readers get one outcome."""

        def read(connection: Connection) -> DecisionStatus | None:
            state = queries.fold(connection, self.id)
            is_unread = self._author.reading is not None and state.is_unread
            has_news = state.award is not None and reminders.any_for(connection, DECISION_PREFIX + self.id)
            return None if is_unread or has_news or state.is_due(connection.now_us()) else status_of(state)

        return self._answer("decision", lambda: self._author.read(read) or self._settle())

    def explain(self) -> list[Remark]:
        """Who said what, when and why."""
        self.status()
        query = partial(explain, decision_id=self.id)
        return self._author.answer(
            ("remarks", self.id), lambda: self._author.read(query)[1], by_type(list[Remark])
        )

    def wait(self, timeout: Duration | None = None) -> DecisionStatus:
        """Block until it is no longer open, or raise `TimeoutError`. A step has `ctx.decision`."""
        return block_on(self._wait(timeout))

    async def await_end(self, timeout: Duration | None = None) -> DecisionStatus:
        """The awaitable twin of `wait`."""
        return await await_on(self._wait(timeout))

    acast = awaitable(cast)
    apropose = awaitable(propose)
    abid = awaitable(bid)
    adecline = awaitable(decline)
    aoverride = awaitable(override)
    astatus = awaitable(status)
    aexplain = awaitable(explain)

    def _bid(self, bidder: str, cost: float | Decimal, offers: Mapping[str, Any], reason: str) -> None:
        with self._author.checking():
            if names := offers.keys() & {"cost", *NOT_OFFERS}:
                raise InvalidInput(f"{min(names)!r} cannot be the name of an offer.")
            bidder = check_name(bidder, "The bidder's name")
            command = Bid(
                bidder,
                arguments.figure(cost, f"The cost in the bid of {bidder!r}"),
                arguments.by_name(offers, f"the bid of {bidder!r}", arguments.offer),
                check_text(reason, "reason"),
            )
        self._send(command, bidder)

    def _send(self, command: Command, name: str) -> None:
        actor = self._author.sign(name)
        # A reason is left out, since a model may word it anew in each pass of a step.
        stem = f"{type(command).__name__.lower()} {digest(self.id, asdict(command) | {'reason': None})}"
        send = decisions.send if self._author.reading is None else decisions.send_from_step
        # Format 1 named a bid so too.
        if isinstance(command, Bid) and self._author.reading is not None and not self._author.has_made(stem):
            self._bid_from_step(command, actor)
            return
        self._author.request(
            stem, lambda transaction, _: send(transaction, self.id, command, actor), AS_IT_IS
        )

    def _bid_from_step(self, bid: Bid, actor: str) -> None:
        """Stores only the bid's round with the step, since a digest in its events would confirm a guess.

        A later pass is held against the bid in the auction itself.
        """

        def job(transaction: Transaction, _: Origin) -> int | OrchestratorError | None:
            if refusal := decisions.send_from_step(transaction, self.id, bid, actor):
                return refusal
            return auction.round_of(transaction.decisions[self.id], bid)

        term = self._author.request(f"bid {digest(self.id, bid.bidder)}", job, AS_IT_IS)
        if term is not None:
            state = self._author.read(partial(queries.fold, decision_id=self.id))
            if not auction.is_same(state.bids[term, bid.bidder][0], bid):
                raise auction.sealed(state, bid.bidder)

    def _answer(self, word: str, get: Callable[[], DecisionStatus]) -> DecisionStatus:
        """A step stores only the version that it has read."""
        fold = partial(queries.fold, decision_id=self.id)
        stored = Stored[DecisionStatus](
            lambda status: status.version,
            lambda version: status_of(self._author.read(partial(fold, version=version))),
        )
        return self._author.answer((word, self.id), get, stored)

    def _settle(self) -> DecisionStatus:
        """Under its lock, where time takes effect and a step's reading is recorded."""

        def job(transaction: Transaction, origin: Origin) -> DecisionStatus:
            if refusal := decisions.send(transaction, self.id, self._author.reading, origin.actor):
                raise refusal
            return status_of(transaction.decisions[self.id])

        return self._author.commit(job, has_effect=False)

    def _wait(self, timeout: Duration | None) -> Waiting[DecisionStatus]:
        self._author.refuse_blocking("Decision.wait", "ctx.decision")
        return polling(
            lambda: status if (status := self.status()).state != "open" else None,
            timeout_or_none(timeout),
            lambda: f"Decision {self.id!r} is still open.",
        )
