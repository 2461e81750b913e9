"""This module holds the pure rules of a consensus, in which a proposal needs a majority in one round.

Each member has one vote in each round, or term, so two rival proposals cannot both win. The event log puts
all votes in one order, which is the work that a network protocol would otherwise do.
"""

from collections import Counter
from typing import Any

from orchestrator.coordination.decisions import commands as decision_commands
from orchestrator.coordination.decisions.commands import CastBallot, MakeProposal
from orchestrator.coordination.decisions.state import DecisionState
from orchestrator.errors import InvalidInput, LimitExceeded, NotFound, Refused
from orchestrator.events.decisions import (
    ConsensusOpened,
    DecisionEscalated,
    DecisionMade,
    ProposalMade,
    TermBegan,
)
from orchestrator.events.descriptions import show_choice
from orchestrator.events.types import Payload
from orchestrator.limits import MAX_PROPOSALS
from orchestrator.rules.seeds_and_hashes import same_value


def cast(state: DecisionState, consensus: ConsensusOpened, command: CastBallot) -> list[Payload]:
    """Returns the event that records a member's yes or no in a consensus, or no event for a repeat."""
    decision_commands.require_party(state, command.voter, consensus.members, "members")
    if not isinstance(command.choice, bool):
        raise InvalidInput(
            f"In {state.name}, the ballot of {command.voter!r} must be true or false, "
            f"not {show_choice(command.choice)}."
        )
    number = 0 if command.proposal is None else _number_of(state, command.proposal)
    if number is None:
        raise NotFound(f"The {state.name} has no proposal {show_choice(command.proposal)}. Propose it first.")
    number = number if command.choice else 0
    if (events := decision_commands.ballot_events(state, command, number)) and command.term is None:
        _refuse_resent(state, command, number)
    return events


def _refuse_resent(state: DecisionState, command: CastBallot, number: int) -> None:
    """Refuses a ballot that repeats one from an earlier round of voting.

    It may be a retried request, which must not count for the current round.
    """
    for term in range(state.first_term, state.term):
        earlier, _ = state.ballots.get((term, command.voter), (None, 0))
        if earlier is not None and (earlier.choice, earlier.proposal) == (command.choice, number):
            raise Refused(
                f"{command.voter!r} cast this ballot in term {term} of {state.name}, which is now in term "
                f"{state.term}. To cast it again, give term={state.term}."
            )


def propose(state: DecisionState, consensus: ConsensusOpened, command: MakeProposal) -> list[Payload]:
    """Returns the event that adds a rival proposal, or no event if the consensus has that proposal."""
    decision_commands.require_party(state, command.by, consensus.members, "members")
    if _number_of(state, command.proposal) is not None:
        return []
    decision_commands.require_open(state, f"The proposal of {command.by!r}")
    if len(state.proposals) >= MAX_PROPOSALS:
        raise LimitExceeded(f"The {state.name} has {MAX_PROPOSALS} proposals, which is the limit.")
    return [ProposalMade(by=command.by, proposal=command.proposal, reason=command.reason)]


def try_close(state: DecisionState, consensus: ConsensusOpened, now_us: int) -> list[Payload]:
    """Returns the event that ends a consensus's current round of voting, if the round is over.

    The event accepts a proposal, begins another round, or escalates to an operator.
    """
    ballots, members = state.current_ballots(), len(consensus.members)
    silent, needed = [name for name in consensus.members if name not in ballots], members // 2 + 1
    yes_votes = Counter(ballot.proposal for ballot in ballots.values() if ballot.choice)
    number, most = yes_votes.most_common(1)[0] if yes_votes else (0, 0)
    if most >= needed:
        why = f"{most} of {members} members are for it in term {state.term}."
        return [DecisionMade(choice=state.proposals[number], how="consensus", why=why)]
    if most + len(silent) < needed:
        why = f"No proposal can have the {needed} of {members} members that it needs in term {state.term}."
        if len(state.proposals) > 1 and state.has_terms_left(consensus.terms):
            return [TermBegan(term=state.term + 1, seconds=(state.deadline_us - now_us) / 1e6, why=why)]
        return [DecisionEscalated(how="rejected", why=why)]
    if state.is_due(now_us):
        return [DecisionEscalated(how="timeout", why=decision_commands.timeout_reason(state, silent))]
    return []


def _number_of(state: DecisionState, proposal: Any) -> int | None:
    return next((number for number, each in enumerate(state.proposals) if same_value(each, proposal)), None)
