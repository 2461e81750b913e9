"""Opens votes, consensus and auctions, and finds them.

MERGED: A handle on one decision.
"""

import builtins
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from decimal import Decimal
from functools import partial
from typing import Any, get_args

from orchestrator.aio import Waiting, await_on, awaitable, block_on, polling
from orchestrator.coordination import arguments, ownership, task_reports
from orchestrator.coordination.caller import AS_IT_IS, AnswerCodec, Author, by_type
from orchestrator.coordination.decisions import auction
from orchestrator.coordination.decisions import queries as decision_queries
from orchestrator.coordination.decisions import vote as decisions_vote
from orchestrator.coordination.decisions import writes as decision_writes
from orchestrator.coordination.decisions.auction import check_winner
from orchestrator.coordination.decisions.commands import (
    CastBallot,
    Command,
    DeclineAuction,
    MakeProposal,
    OverrideOutcome,
    PlaceBid,
)
from orchestrator.coordination.decisions.state import Phase
from orchestrator.coordination.decisions.status import DecisionStatus, Remark, explain, status_of
from orchestrator.coordination.decisions.vote import require_allowed
from orchestrator.coordination.facts.rules import Origin
from orchestrator.durations import Duration, seconds, timeout_or_none
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, NotFound, OrchestratorError
from orchestrator.events.catalog import Unreadable
from orchestrator.events.decisions import (
    ESCALATE,
    AuctionOpened,
    ConsensusOpened,
    DecisionOpening,
    Kind,
    VoteOpened,
)
from orchestrator.events.envelope import DECISION_PREFIX
from orchestrator.events.types import Owned
from orchestrator.limits import (
    MAX_COUNT,
    MAX_TERMS,
    check_choice,
    check_int,
    check_name,
    check_text,
    version_or_none,
)
from orchestrator.rules.derived_keys import digest
from orchestrator.rules.lanes import brief
from orchestrator.saga.codec import plain, published
from orchestrator.store import outbox
from orchestrator.store.connection import Connection

# The names that `bid` has other uses for.
NOT_OFFERS = {"self", "bidder", "reason"}

# A step stores each of these commands under a name that begins with this word, so the words must not change.
_STORED_VERBS = {
    CastBallot: "cast",
    MakeProposal: "propose",
    PlaceBid: "bid",
    DeclineAuction: "decline",
    OverrideOutcome: "override",
}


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
            command = CastBallot(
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
            command = MakeProposal(by, proposal, check_text(reason, "reason"))
        self._send(command, by)

    def bid(self, bidder: str, cost: float | Decimal, **offers: Any) -> None:
        """One sealed bid a round. An offer is a number, a flag or text. `reason=` says why."""
        reason = offers.pop("reason", "")
        self._bid(bidder, cost, offers, reason)

    def decline(self, bidder: str, *, reason: str = "") -> None:
        """The winner of an auction gives the award up, and it passes to the runner-up."""
        with self._author.checking():
            command = DeclineAuction(check_name(bidder, "The bidder's name"), check_text(reason, "reason"))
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
            command = OverrideOutcome(by, choice, reason, version_or_none(expected_version))
        self._send(command, by)

    def status(self) -> DecisionStatus:
        """How it stands. Whoever first finds it overdue closes it, so all readers get one outcome."""

        def read(connection: Connection) -> DecisionStatus | None:
            state = decision_queries.fold(connection, self.id)
            is_unread = self._author.reading is not None and state.is_unread
            has_news = state.award is not None and outbox.any_for(connection, DECISION_PREFIX + self.id)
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
            command = PlaceBid(
                bidder,
                arguments.figure(cost, f"The cost in the bid of {bidder!r}"),
                arguments.by_name(offers, f"the bid of {bidder!r}", arguments.offer),
                check_text(reason, "reason"),
            )
        self._send(command, bidder)

    def _send(self, command: Command, name: str) -> None:
        actor = self._author.sign(name)
        # A reason is left out, since a model may word it anew in each pass of a step.
        stem = f"{_STORED_VERBS[type(command)]} {digest(self.id, asdict(command) | {'reason': None})}"
        send = decision_writes.send if self._author.reading is None else decision_writes.send_from_step
        # Format 1 named a bid so too.
        if (
            isinstance(command, PlaceBid)
            and self._author.reading is not None
            and not self._author.has_made(stem)
        ):
            self._bid_from_step(command, actor)
            return
        self._author.request(
            stem, lambda transaction, _: send(transaction, self.id, command, actor), AS_IT_IS
        )

    def _bid_from_step(self, bid: PlaceBid, actor: str) -> None:
        """Stores only the bid's round with the step, since a digest in its events would confirm a guess.

        A later pass is held against the bid in the auction itself.
        """

        def job(transaction: Transaction, _: Origin) -> int | OrchestratorError | None:
            if refusal := decision_writes.send_from_step(transaction, self.id, bid, actor):
                return refusal
            return auction.round_of(transaction.decisions[self.id], bid)

        term = self._author.request(f"bid {digest(self.id, bid.bidder)}", job, AS_IT_IS)
        if term is not None:
            state = self._author.read(partial(decision_queries.fold, decision_id=self.id))
            if not auction.is_same(state.bids[term, bid.bidder][0], bid):
                raise auction.sealed(state, bid.bidder)

    def _answer(self, word: str, get: Callable[[], DecisionStatus]) -> DecisionStatus:
        """A step stores only the version that it has read."""
        fold = partial(decision_queries.fold, decision_id=self.id)
        stored = AnswerCodec[DecisionStatus](
            lambda status: status.version,
            lambda version: status_of(self._author.read(partial(fold, version=version))),
        )
        return self._author.answer((word, self.id), get, stored)

    def _settle(self) -> DecisionStatus:
        """Under its lock, where time takes effect and a step's reading is recorded."""

        def job(transaction: Transaction, origin: Origin) -> DecisionStatus:
            if refusal := decision_writes.send(transaction, self.id, self._author.reading, origin.actor):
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


_ACCEPT_WITHIN_S = 30
_BATCH = 50


class Decisions:
    """Opens votes, consensus and auctions, and finds them.

    Opening one again with the same settings gives the same decision, and with others a `Conflict`.

    `authorities` may override it, earlier ones outranking later. `subject` says what it is about.
    """

    def __init__(self, author: Author) -> None:
        self._author = author

    def vote(
        self,
        id: str,
        *,
        voters: Iterable[str] | Mapping[str, float],
        timeout: Duration,
        default: Any,
        choices: Iterable[Any] | None = None,
        tie_breaker: str | None = None,
        tie_choice: Any = None,
        authorities: Iterable[str] = (),
        subject: Any = None,
    ) -> Decision:
        """The choice with the most weight wins, as soon as that is certain. Otherwise `default` does.

        The default `"escalate"` sends it to a person. A ballot must be among `choices`. Without those, it
        must not be another spelling of the default or of an earlier ballot.

        A tie goes to the ballot of `tie_breaker`, or else to `tie_choice`. With `choices`, the tie-breaker
        need not be among the voters.
        """
        with self._author.checking():
            opening = VoteOpened(
                **self._common(timeout, authorities, subject),
                voters=arguments.weights(voters),
                default=arguments.choice(default, 'A vote\'s default, a choice or "escalate",'),
                choices=[] if choices is None else arguments.choices(choices),
                tie_voter=None if tie_breaker is None else check_name(tie_breaker, "tie_breaker, a name,"),
                tie_choice=None if tie_choice is None else arguments.choice(tie_choice, "tie_choice"),
            )
            _check_vote(opening, self._author.max_value_bytes)
            # A vote that format 1 has stored may be opened again.
            if _may_be_a_choice(opening) and not self._exists(self._handle(id)):
                raise InvalidInput(
                    f"The tie_breaker {tie_breaker!r} is not among the voters. If it is the choice that "
                    "wins a tie, give it as tie_choice. If it is an outsider's name, give the vote choices "
                    "without it."
                )
        return self._open(id, opening)

    def consensus(
        self,
        id: str,
        *,
        members: Iterable[str],
        proposal: Any,
        timeout: Duration,
        authorities: Iterable[str] = (),
        terms: int = 3,
        subject: Any = None,
    ) -> Decision:
        """A proposal needs more than half of the members in time. Otherwise it goes to a person.

        If rival proposals split the members, they vote anew, for at most `terms` terms.
        """
        with self._author.checking():
            if isinstance(members, Mapping):
                raise InvalidInput("The members of a consensus have no weights. Give a list of their names.")
            opening = ConsensusOpened(
                **self._common(timeout, authorities, subject),
                members=sorted(arguments.parties(members, "members")),
                proposal=arguments.choice(proposal, "The proposal"),
                terms=check_int(terms, "terms", 1, MAX_TERMS),
            )
        return self._open(id, opening)

    def auction(
        self,
        id: str,
        *,
        timeout: Duration,
        require: Mapping[str, Any] | None = None,
        score: Mapping[str, float] | None = None,
        bidders: Iterable[str] = (),
        rounds: int = 1,
        default: str | None = ESCALATE,
        authorities: Iterable[str] = (),
        subject: Any = None,
        task: str | None = None,
        queue: str = "default",
        accept_within: Duration = _ACCEPT_WITHIN_S,
        detach: bool = False,
    ) -> Decision:
        """The lowest bid that offers at least `require` wins, or with `score` the highest weighted sum.

        With `bidders`, it closes once they all have bid. With `task`, the winner gets a lone task of that
        name, whose input is `subject`. The award passes on if that is not claimed in time, or its holder
        fails or dies. If a step opens it and is undone, it is withdrawn, unless you `detach` it.
        """
        with self._author.checking():
            opening = AuctionOpened(
                **self._common(timeout, authorities, subject),
                require=arguments.by_name({} if require is None else require, "require", arguments.offer),
                score=arguments.by_name({} if score is None else score, "score", arguments.figure),
                bidders=sorted(arguments.parties(bidders, "bidders", empty=True)),
                rounds=check_int(rounds, "rounds", 1, MAX_TERMS),
                default=None if default is None else check_name(default, "An auction's default"),
                task=None if task is None else check_name(task, "The task's name"),
                queue=check_name(queue, "The queue's name"),
                accept_within=seconds(accept_within, "accept_within", zero=False),
            )
            _check_auction(opening)
        return self._open(id, opening, is_owned=not detach)

    def get(self, id: str) -> Decision:
        """A handle on a decision, or `NotFound`."""
        decision = self._handle(id)
        if not self._author.answer(("exists", decision.id), partial(self._exists, decision), AS_IT_IS):
            raise decision_queries.no_such_decision(decision.id)
        return decision

    def list(
        self,
        prefix: str = "",
        *,
        state: Phase | None = None,
        kind: Kind | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> builtins.list[DecisionStatus]:
        """The decisions whose ids begin so, by id. `after` is the last id of the page before."""
        with self._author.checking():
            wanted = decision_queries.Listing(
                state=None if state is None else check_choice(state, "state", get_args(Phase)),
                kind=None if kind is None else check_choice(kind, "kind", get_args(Kind)),
                **arguments.page(prefix, after, limit),
            )
        found = []
        close_overdue(self._author)
        search = partial(self._author.read, partial(decision_queries.search, wanted=wanted))
        for decision_id in self._author.answer(
            ("decisions", prefix, state, kind, after, limit), search, AS_IT_IS
        ):
            try:
                found.append(Decision(self._author, decision_id).status())
            except Unreadable as fault:
                self._author.engine().memory.complain(f"{fault} It is left out.")
        return found

    avote = awaitable(vote)
    aconsensus = awaitable(consensus)
    aauction = awaitable(auction)
    aget = awaitable(get)
    alist = awaitable(list)

    def _exists(self, decision: Decision) -> bool:
        try:
            self._author.read(partial(decision_queries.require, decision_id=decision.id))
        except NotFound:
            return False
        return True

    def _handle(self, decision_id: str) -> Decision:
        with self._author.checking():
            return Decision(self._author, check_name(decision_id, "A decision's id"))

    def _common(self, timeout: Duration, authorities: Iterable[str], subject: Any) -> dict[str, Any]:
        if isinstance(authorities, set | frozenset) and len(authorities) > 1:
            raise InvalidInput("authorities are in order of rank, so give a list and not a set.")
        return {
            "timeout": seconds(timeout, "A decision's timeout", zero=False),
            "authorities": arguments.parties(authorities, "authorities", empty=True),
            "subject": published(subject, "A decision's subject", self._author.max_value_bytes),
        }

    def _open(self, decision_id: str, opening: DecisionOpening, *, is_owned: bool = False) -> Decision:
        def job(transaction: Transaction, origin: Origin) -> OrchestratorError | None:
            # Peers may all open it, and it belongs to the first.
            owns = (
                is_owned and origin.run is not None and not decision_writes.settled(transaction, decision.id)
            )
            signed = opening.model_copy(update={"run": origin.run, "step": origin.step})
            refusal = decision_writes.begin(transaction, decision.id, signed, origin.actor)
            if owns and refusal is None:
                ownership.take(transaction, origin, Owned(kind="auction", id=decision.id))
            return refusal

        decision = self._handle(decision_id)
        # A timeout may be the time that is left until some moment.
        asked = opening.model_dump(mode="json", exclude={"timeout"}, exclude_defaults=True)
        self._author.request(f"open {brief(decision.id)}", job, AS_IT_IS, asked=asked)
        return decision


def _check_vote(vote: VoteOpened, max_bytes: int) -> None:
    plain(vote.choices, "The list of choices", max_bytes)
    if vote.default != ESCALATE:
        decisions_vote.check(vote.default, [*vote.choices, vote.tie_choice], "The default")
    if vote.tie_choice is not None:
        if vote.tie_voter is not None:
            raise InvalidInput("Give tie_breaker or tie_choice, not both: a tie has one rule.")
        require_allowed(vote, vote.tie_choice, "tie_choice")


def _may_be_a_choice(vote: VoteOpened) -> bool:
    """Of its tie-breaker. A tie would wait in vain for the ballot of a choice."""
    is_outsider = vote.tie_voter is not None and vote.tie_voter not in vote.voters
    return is_outsider and (not vote.choices or vote.tie_voter in vote.choices)


def _check_auction(auction: AuctionOpened) -> None:
    check_winner(auction, auction.default or "")
    if names := auction.require.keys() & {"cost", *NOT_OFFERS} | auction.score.keys() & NOT_OFFERS:
        raise InvalidInput(f"{min(names)!r} is not an offer, so no bid could be judged by it in that way.")
    if auction.task is None and (auction.queue, auction.accept_within) != ("default", _ACCEPT_WITHIN_S):
        raise InvalidInput("queue and accept_within are about the winner's task. Give task= too.")


def close_overdue(author: Author) -> None:
    """Before a list is read, since no worker may have been there to do it."""
    engine = author.engine()

    def overdue(connection: Connection) -> list[str]:
        return decision_queries.due(connection, connection.now_us(), engine.memory.unreadable, _BATCH)

    def close(transaction: Transaction) -> None:
        transaction.registers.hold(streams)
        for stream in streams:
            task_reports.attend(transaction, stream, [], author.actor)

    streams: list[str] = []
    # The same again are those whose winners' tasks another transaction holds.
    while (found := author.read(overdue)) and found != streams:
        streams = found
        engine.commit(close)
