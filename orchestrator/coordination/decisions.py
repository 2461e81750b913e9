"""Opens votes, consensus and auctions, and finds them."""

import builtins
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, get_args

from orchestrator.coordination import arguments
from orchestrator.coordination.author import AS_IT_IS, Author
from orchestrator.coordination.decision import NOT_OFFERS, Decision
from orchestrator.durations import Duration, seconds
from orchestrator.engine.coordination import decisions, owning, topics
from orchestrator.engine.transaction import Transaction
from orchestrator.errors import InvalidInput, NotFound, OrchestratorError
from orchestrator.events.decisions import ESCALATE, AuctionOpened, ConsensusOpened, Kind, Opening, VoteOpened
from orchestrator.events.types import Owned
from orchestrator.events.upcasting import Unreadable
from orchestrator.limits import MAX_TERMS, check_choice, check_int, check_name
from orchestrator.projections.decisions import queries
from orchestrator.projections.decisions.status import DecisionStatus
from orchestrator.rules.decisions import spelling
from orchestrator.rules.decisions.auction import check_winner
from orchestrator.rules.decisions.state import Phase
from orchestrator.rules.decisions.vote import require_allowed
from orchestrator.rules.facts import Origin
from orchestrator.rules.lanes import brief
from orchestrator.saga.codec import plain, published
from orchestrator.store.connection import Connection
from orchestrator.twins import awaitable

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
            raise queries.no_such_decision(decision.id)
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
            wanted = queries.Listing(
                state=None if state is None else check_choice(state, "state", get_args(Phase)),
                kind=None if kind is None else check_choice(kind, "kind", get_args(Kind)),
                **arguments.page(prefix, after, limit),
            )
        found = []
        close_overdue(self._author)
        search = partial(self._author.read, partial(queries.search, wanted=wanted))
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
            self._author.read(partial(queries.require, decision_id=decision.id))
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

    def _open(self, decision_id: str, opening: Opening, *, is_owned: bool = False) -> Decision:
        def job(transaction: Transaction, origin: Origin) -> OrchestratorError | None:
            # Peers may all open it, and it belongs to the first.
            owns = is_owned and origin.run is not None and not decisions.settled(transaction, decision.id)
            signed = opening.model_copy(update={"run": origin.run, "step": origin.step})
            refusal = decisions.begin(transaction, decision.id, signed, origin.actor)
            if owns and refusal is None:
                owning.take(transaction, origin, Owned(kind="auction", id=decision.id))
            return refusal

        decision = self._handle(decision_id)
        # A timeout may be the time that is left until some moment.
        asked = opening.model_dump(mode="json", exclude={"timeout"}, exclude_defaults=True)
        self._author.request(f"open {brief(decision.id)}", job, AS_IT_IS, asked=asked)
        return decision


def _check_vote(vote: VoteOpened, max_bytes: int) -> None:
    plain(vote.choices, "The list of choices", max_bytes)
    if vote.default != ESCALATE:
        spelling.check(vote.default, [*vote.choices, vote.tie_choice], "The default")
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
        return queries.due(connection, connection.now_us(), engine.memory.unreadable, _BATCH)

    def close(transaction: Transaction) -> None:
        transaction.registers.hold(streams)
        for stream in streams:
            topics.attend(transaction, stream, [], author.actor)

    streams: list[str] = []
    # The same again are those whose winners' tasks another transaction holds.
    while (found := author.read(overdue)) and found != streams:
        streams = found
        engine.commit(close)
