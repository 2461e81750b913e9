"""This module defines `Decisions` and `Decision`, the public interface for votes, consensus and auctions."""

import builtins
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict
from decimal import Decimal
from functools import partial
from typing import Any, get_args

from orchestrator.async_wrappers import Waiting, await_on, awaitable, block_on, polling
from orchestrator.coordination import arguments, deferred_work, owned_resources
from orchestrator.coordination.decisions import auction
from orchestrator.coordination.decisions import queries as decision_queries
from orchestrator.coordination.decisions import vote as vote_rules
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
from orchestrator.coordination.requester import JSON_CODEC, AnswerCodec, Requester, codec_for_type
from orchestrator.durations import Duration, seconds, timeout_or_none
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, NotFound, OrchestratorError
from orchestrator.events.decisions import (
    ESCALATE,
    AuctionOpened,
    ConsensusOpened,
    DecisionKind,
    DecisionOpening,
    VoteOpened,
)
from orchestrator.events.decoding import Unreadable
from orchestrator.events.envelope import DECISION_PREFIX
from orchestrator.events.types import Owned
from orchestrator.limits import (
    MAX_COUNT,
    MAX_TERMS,
    check_choice,
    check_expected_version,
    check_int,
    check_name,
    check_text,
)
from orchestrator.rules.lanes import shorten
from orchestrator.rules.seeds_and_hashes import digest
from orchestrator.saga.codec import encode_plain_json, encode_untyped
from orchestrator.store import outbox
from orchestrator.store.connection import Connection

_ACCEPT_WITHIN_S = 30
# How many overdue decisions one transaction closes.
_BATCH = 50

# These names are parameters of `Decision.bid`, so no offer can have them.
RESERVED_OFFER_NAMES = {"self", "bidder", "reason"}

# A step stores each of these commands under a name that begins with this word, so the words must not change.
_STORED_VERBS = {
    CastBallot: "cast",
    MakeProposal: "propose",
    PlaceBid: "bid",
    DeclineAuction: "decline",
    OverrideOutcome: "override",
}


class Decision:
    """A `Decision` is a handle on one vote, consensus or auction.

    Repeating a ballot, bid or proposal changes nothing, even after the decision has closed. A new ballot, bid
    or proposal that arrives late is not counted. Inside a step the call then returns normally, and elsewhere
    it raises `Refused`.
    """

    def __init__(self, requester: Requester, id: str) -> None:
        self.id = id
        self._requester = requester

    def __repr__(self) -> str:
        return f"Decision({self.id!r})"

    def cast(
        self, voter: str, choice: Any, *, reason: str = "", proposal: Any = None, term: int | None = None
    ) -> None:
        """Casts a ballot. If you pass `term`, the ballot counts only in that round of voting.

        In a consensus, `choice` is True to support `proposal`, which defaults to the first proposal, or False
        to support none.
        """
        with self._requester.checking():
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
        """Adds a member's rival proposal to a consensus. Proposing does not cast a ballot."""
        with self._requester.checking():
            by, proposal = check_name(by, "The member's name"), arguments.choice(proposal, "The proposal")
            command = MakeProposal(by, proposal, check_text(reason, "reason"))
        self._send(command, by)

    def bid(self, bidder: str, cost: float | Decimal, **offers: Any) -> None:
        """Enters a sealed bid in an auction. Each bidder has one bid in each round.

        Each keyword argument is an offer: an attribute of the bid, given as a number, a boolean or a string.
        The keyword `reason` is not an offer, and explains the bid.
        """
        reason = offers.pop("reason", "")
        self._bid(bidder, cost, offers, reason)

    def decline(self, bidder: str, *, reason: str = "") -> None:
        """Gives up the win of `bidder` in an auction, so that the runner-up wins instead."""
        with self._requester.checking():
            command = DeclineAuction(check_name(bidder, "The bidder's name"), check_text(reason, "reason"))
        self._send(command, command.bidder)

    def override(self, by: str, choice: Any, *, reason: str, expected_version: int | None = None) -> None:
        """Sets the outcome of a vote, consensus or auction, whatever the ballots or bids say.

        `by` must be among the decision's `authorities`, in which earlier names outrank later ones. In an
        auction, `choice` is a bidder's name. An override is refused once a step has read the outcome.
        """
        with self._requester.checking():
            by, reason = (
                check_name(by, "The authority's name"),
                check_text(reason, "The reason for an override"),
            )
            if not reason.strip():
                raise InvalidInput(f"The override by {by!r} needs a reason, which is kept in the log.")
            choice = arguments.choice(choice, f"The choice of {by!r}")
            command = OverrideOutcome(by, choice, reason, check_expected_version(expected_version))
        self._send(command, by)

    def status(self) -> DecisionStatus:
        """Returns the current status of the vote, consensus or auction.

        The first reader to find it past its deadline closes it, so that all readers see the same outcome.
        """

        def read(connection: Connection) -> DecisionStatus | None:
            state = decision_queries.read_state(connection, self.id)
            is_unread = self._requester.read_outcome_command is not None and state.is_unread
            has_follow_up = state.award is not None and outbox.any_for(connection, DECISION_PREFIX + self.id)
            return (
                None if is_unread or has_follow_up or state.is_due(connection.now_us()) else status_of(state)
            )

        return self._answer("decision", lambda: self._requester.read(read) or self._read_under_lock())

    def explain(self) -> list[Remark]:
        """Returns the history of the vote, consensus or auction: who did what, when and why."""
        self.status()

        def read() -> list[Remark]:
            _, remarks = self._requester.read(partial(explain, decision_id=self.id))
            return remarks

        return self._requester.answer(("remarks", self.id), read, codec_for_type(list[Remark]))

    def wait(self, timeout: Duration | None = None) -> DecisionStatus:
        """Blocks until the vote, consensus or auction is no longer open, and returns its status.

        Raises `TimeoutError` after `timeout`. In a step, use `ctx.decision` instead.
        """
        return block_on(self._wait(timeout))

    async def await_end(self, timeout: Duration | None = None) -> DecisionStatus:
        """This is the async counterpart of `wait`."""
        return await await_on(self._wait(timeout))

    acast = awaitable(cast)
    apropose = awaitable(propose)
    abid = awaitable(bid)
    adecline = awaitable(decline)
    aoverride = awaitable(override)
    astatus = awaitable(status)
    aexplain = awaitable(explain)

    def _bid(self, bidder: str, cost: float | Decimal, offers: Mapping[str, Any], reason: str) -> None:
        """Checks and enters a bid in an auction.

        Unlike `bid`, it takes the bid's attributes as a mapping, which is how a server receives them.
        """
        with self._requester.checking():
            if names := offers.keys() & {"cost", *RESERVED_OFFER_NAMES}:
                raise InvalidInput(f"{min(names)!r} cannot be the name of an offer.")
            bidder = check_name(bidder, "The bidder's name")
            command = PlaceBid(
                bidder,
                arguments.number(cost, f"The cost in the bid of {bidder!r}"),
                arguments.offers_by_name(offers, f"the bid of {bidder!r}", arguments.offer),
                check_text(reason, "reason"),
            )
        self._send(command, bidder)

    def _send(self, command: Command, name: str) -> None:
        actor = self._requester.actor_for(name)
        # The reason is left out, because a language model may word it differently in each pass of a step.
        stem = f"{_STORED_VERBS[type(command)]} {digest(self.id, asdict(command) | {'reason': None})}"
        send = (
            decision_writes.send
            if self._requester.read_outcome_command is None
            else decision_writes.send_from_step
        )
        # A step of log format 1 stored its bid under `stem` too, and must find it there again.
        if (
            isinstance(command, PlaceBid)
            and self._requester.read_outcome_command is not None
            and not self._requester.has_made(stem)
        ):
            self._bid_from_step(command, actor)
            return
        self._requester.request(
            stem, lambda transaction, _: send(transaction, self.id, command, actor), JSON_CODEC
        )

    def _bid_from_step(self, bid: PlaceBid, actor: str) -> None:
        """Enters a step's sealed bid, and stores only the auction's round number in the step's checkpoint.

        A hash of the bid in the run's events would let a reader confirm a guess at the bid. So when the
        step's function runs again, its bid is compared with the bid that the auction itself has recorded.
        """

        def job(transaction: Transaction, _: Origin) -> int | OrchestratorError | None:
            if refusal := decision_writes.send_from_step(transaction, self.id, bid, actor):
                return refusal
            return auction.round_of(transaction.decisions[self.id], bid)

        term = self._requester.request(f"bid {digest(self.id, bid.bidder)}", job, JSON_CODEC)
        if term is not None:
            state = self._requester.read(partial(decision_queries.read_state, decision_id=self.id))
            recorded, _ = state.bids[term, bid.bidder]
            if not auction.is_same_bid(recorded, bid):
                raise auction.changed_bid_refusal(state, bid.bidder)

    def _read_outcome(self) -> DecisionStatus:
        """Returns the status of the vote, consensus or auction that a step has been waiting for.

        It also records that the step has read the outcome.
        """
        return self._answer("outcome", self._read_under_lock)

    def _status_at(self, version: int) -> DecisionStatus:
        query = partial(decision_queries.read_state, decision_id=self.id, version=version)
        return status_of(self._requester.read(query))

    def _answer(self, kind: str, get: Callable[[], DecisionStatus]) -> DecisionStatus:
        """Returns `get()`, which reads the status of a vote, consensus or auction.

        A step stores only the status's version, and reads that version again each time its function reruns.
        """
        codec = AnswerCodec[DecisionStatus](lambda status: status.version, self._status_at)
        return self._requester.answer((kind, self.id), get, codec)

    def _read_under_lock(self) -> DecisionStatus:
        """Locks the vote, consensus or auction, closes it if it is overdue, and returns its status.

        In a step, it also records that the step has read the outcome.
        """

        def job(transaction: Transaction, origin: Origin) -> DecisionStatus:
            if refusal := decision_writes.send(
                transaction, self.id, self._requester.read_outcome_command, origin.actor
            ):
                raise refusal
            return status_of(transaction.decisions[self.id])

        return self._requester.commit(job, has_effect=False)

    def _wait(self, timeout: Duration | None) -> Waiting[DecisionStatus]:
        self._requester.refuse_blocking("Decision.wait", "ctx.decision")
        return polling(
            lambda: status if (status := self.status()).state != "open" else None,
            timeout_or_none(timeout),
            lambda: f"Decision {self.id!r} is still open.",
        )


class Decisions:
    """`Decisions` opens and finds group decisions: votes, consensus and auctions.

    Get it from `app.decisions` or `ctx.decisions`.

    Opening a decision again with the same settings returns the same decision, and with other settings raises
    `Conflict`. `authorities` names those who may override the outcome, with earlier names outranking later
    ones. `subject` says what the decision is about.
    """

    def __init__(self, requester: Requester) -> None:
        self._requester = requester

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
        """Opens a vote. The choice with the most weight wins as soon as that is certain.

        If no choice wins, `default` applies. The default `"escalate"` hands the decision to an operator. A
        ballot must be among `choices`. If there are no `choices`, a ballot must not be another spelling of
        the default or of an earlier ballot, such as "Yes." for "yes".

        A tie goes to the choice of the voter named `tie_breaker`, or else to `tie_choice`. If the vote has
        `choices`, the tie-breaker need not be among the voters.
        """
        with self._requester.checking():
            opening = VoteOpened(
                **self._common_settings(timeout, authorities, subject),
                voters=arguments.weights(voters),
                default=arguments.choice(default, 'A vote\'s default, a choice or "escalate",'),
                choices=[] if choices is None else arguments.choices(choices),
                tie_voter=None if tie_breaker is None else check_name(tie_breaker, "tie_breaker, a name,"),
                tie_choice=None if tie_choice is None else arguments.choice(tie_choice, "tie_choice"),
            )
            _check_vote(opening, self._requester.max_value_bytes)
            # A vote that was stored in log format 1 may be opened again, although it would fail this check.
            if _tie_breaker_may_be_a_choice(opening) and not self._exists(self._handle(id)):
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
        """Opens a consensus, in which a proposal needs more than half of the members before `timeout`.

        If rival proposals split the members, they vote again, for at most `terms` rounds in all. If no
        proposal gets a majority, the decision is escalated to an operator.
        """
        with self._requester.checking():
            if isinstance(members, Mapping):
                raise InvalidInput("The members of a consensus have no weights. Give a list of their names.")
            opening = ConsensusOpened(
                **self._common_settings(timeout, authorities, subject),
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
        """Opens an auction. The cheapest bid whose attributes meet the minimums in `require` wins.

        With `score`, which gives each attribute a weight, the bid with the highest weighted sum wins instead.
        With `bidders`, the auction closes as soon as all of them have bid.

        With `task`, the winner gets a standalone task of that name, whose input is `subject`. The task passes
        to the runner-up if the winner does not claim it in time, or fails or dies while holding it.

        If a step opens the auction and is later undone, the auction is withdrawn, unless you pass `detach`.
        """
        with self._requester.checking():
            opening = AuctionOpened(
                **self._common_settings(timeout, authorities, subject),
                require=arguments.offers_by_name(
                    {} if require is None else require, "require", arguments.offer
                ),
                score=arguments.offers_by_name({} if score is None else score, "score", arguments.number),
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
        """Returns a handle on the vote, consensus or auction with this id, or raises `NotFound`."""
        decision = self._handle(id)
        if not self._requester.answer(("exists", decision.id), partial(self._exists, decision), JSON_CODEC):
            raise decision_queries.no_such_decision(decision.id)
        return decision

    def list(
        self,
        prefix: str = "",
        *,
        state: Phase | None = None,
        kind: DecisionKind | None = None,
        after: str | None = None,
        limit: int = 100,
    ) -> builtins.list[DecisionStatus]:
        """Returns each vote, consensus and auction whose id begins with `prefix`, in order of id.

        To get the next page, pass the last id of the previous page as `after`.
        """
        with self._requester.checking():
            wanted = decision_queries.DecisionFilter(
                state=None if state is None else check_choice(state, "state", get_args(Phase)),
                kind=None if kind is None else check_choice(kind, "kind", get_args(DecisionKind)),
                **arguments.page(prefix, after, limit),
            )
        found = []
        close_overdue(self._requester)
        search = partial(self._requester.read, partial(decision_queries.search, wanted=wanted))
        for decision_id in self._requester.answer(
            ("decisions", prefix, state, kind, after, limit), search, JSON_CODEC
        ):
            try:
                found.append(Decision(self._requester, decision_id).status())
            except Unreadable as fault:
                self._requester.engine().cache.log_once(f"{fault} It is left out.")
        return found

    avote = awaitable(vote)
    aconsensus = awaitable(consensus)
    aauction = awaitable(auction)
    aget = awaitable(get)
    alist = awaitable(list)

    def _exists(self, decision: Decision) -> bool:
        try:
            self._requester.read(partial(decision_queries.require, decision_id=decision.id))
        except NotFound:
            return False
        return True

    def _handle(self, decision_id: str) -> Decision:
        with self._requester.checking():
            return Decision(self._requester, check_name(decision_id, "A decision's id"))

    def _common_settings(self, timeout: Duration, authorities: Iterable[str], subject: Any) -> dict[str, Any]:
        if isinstance(authorities, set | frozenset) and len(authorities) > 1:
            raise InvalidInput("authorities are in order of rank, so give a list and not a set.")
        return {
            "timeout": seconds(timeout, "A decision's timeout", zero=False),
            "authorities": arguments.parties(authorities, "authorities", empty=True),
            "subject": encode_plain_json(subject, "A decision's subject", self._requester.max_value_bytes),
        }

    def _open(self, decision_id: str, opening: DecisionOpening, *, is_owned: bool = False) -> Decision:
        def job(transaction: Transaction, origin: Origin) -> OrchestratorError | None:
            # Several peers may open the same decision, and the first of them owns it.
            owns = (
                is_owned
                and origin.run is not None
                and not decision_writes.lock_and_catch_up(transaction, decision.id)
            )
            with_opener = opening.model_copy(update={"run": origin.run, "step": origin.step})
            refusal = decision_writes.open_decision(transaction, decision.id, with_opener, origin.actor)
            if owns and refusal is None:
                owned_resources.take(transaction, origin, Owned(kind="auction", id=decision.id))
            return refusal

        decision = self._handle(decision_id)
        # The timeout may differ in each pass of a step, as when it is the time left until a fixed moment.
        asked = opening.model_dump(mode="json", exclude={"timeout"}, exclude_defaults=True)
        self._requester.request(f"open {shorten(decision.id)}", job, JSON_CODEC, asked=asked)
        return decision


def _check_vote(vote: VoteOpened, max_bytes: int) -> None:
    encode_untyped(vote.choices, "The list of choices", max_bytes)
    if vote.default != ESCALATE:
        vote_rules.refuse_respelling(vote.default, [*vote.choices, vote.tie_choice], "The default")
    if vote.tie_choice is not None:
        if vote.tie_voter is not None:
            raise InvalidInput("Give tie_breaker or tie_choice, not both: a tie has one rule.")
        require_allowed(vote, vote.tie_choice, "tie_choice")


def _tie_breaker_may_be_a_choice(vote: VoteOpened) -> bool:
    """Returns whether the user may have given a choice as `tie_breaker`, which must be a voter's name.

    A tied vote would then wait in vain for a ballot from that name.
    """
    is_outsider = vote.tie_voter is not None and vote.tie_voter not in vote.voters
    return is_outsider and (not vote.choices or vote.tie_voter in vote.choices)


def _check_auction(auction: AuctionOpened) -> None:
    check_winner(auction, auction.default or "")
    if (
        names := auction.require.keys() & {"cost", *RESERVED_OFFER_NAMES}
        | auction.score.keys() & RESERVED_OFFER_NAMES
    ):
        raise InvalidInput(
            f"{min(names)!r} is not an offer, so it cannot be used in that way to compare bids."
        )
    if auction.task is None and (auction.queue, auction.accept_within) != ("default", _ACCEPT_WITHIN_S):
        raise InvalidInput("queue and accept_within are about the winner's task. Give task= too.")


def close_overdue(requester: Requester) -> None:
    """Closes each vote, consensus and auction whose deadline has passed.

    Call it before listing them, in case no worker has closed them.
    """
    engine = requester.engine()

    def overdue(connection: Connection) -> list[str]:
        return decision_queries.due(connection, connection.now_us(), engine.cache.unreadable, _BATCH)

    def close(transaction: Transaction) -> None:
        transaction.registers.lock_all(streams)
        for stream in streams:
            deferred_work.process(transaction, stream, [], requester.actor)

    streams: list[str] = []
    # If the same decisions are found again, another transaction has locked their winners' tasks, so give up.
    while (found := requester.read(overdue)) and found != streams:
        streams = found
        engine.commit(close)
