"""Properties of the rules of decisions, each against a plain count or a search of all that could follow."""

from contextlib import suppress
from fractions import Fraction
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import Refused
from orchestrator.coordination.decisions.commands import CastBallot, DeclineAuction, MakeProposal, PlaceBid
from orchestrator.coordination.decisions.rules import decide, follow_up_decision
from orchestrator.coordination.decisions.state import evolve, opened
from orchestrator.events.decisions import AuctionOpened, ConsensusOpened, VoteOpened

SECOND = 1_000_000
NAMES = "abcde"
seeded = settings(max_examples=150, derandomize=True, deadline=None, database=None)


def settle(state, now_us):
    while events := follow_up_decision(state, now_us):
        for event in events:
            evolve(state, event, now_us)
    return state


def after(opening, commands, until_us=0):
    state = opened("d", opening, 0)
    for command in commands:
        with suppress(Refused):
            for event in decide(state, command):
                evolve(state, event, 0)
        settle(state, 0)
    return settle(state, until_us)


def result(state):
    return state.phase, state.choice


@st.composite
def votes(draw):
    weights = draw(
        st.dictionaries(st.sampled_from(NAMES[:4]), st.sampled_from([0.1, 0.2, 0.3, 1, 2]), min_size=1)
    )
    tie = draw(st.sampled_from([{}, {"tie_voter": "a"}, {"tie_voter": "chair"}, {"tie_choice": "x"}]))
    opening = VoteOpened(timeout=1, voters=weights, default=draw(st.sampled_from(["z", "escalate"])), **tie)
    said = draw(st.dictionaries(st.sampled_from([*weights, "chair"]), st.sampled_from("xyw")))
    return opening, [CastBallot(voter, choice) for voter, choice in said.items()]


def counted(vote, said):
    """The choice of a full count, or None."""
    tally = {}
    for voter, weight in vote.voters.items():
        tally[said[voter]] = tally.get(said[voter], 0) + Fraction(str(weight))
    tied = [choice for choice, weight in tally.items() if weight == max(tally.values())]
    picks = [*(tied if len(tied) == 1 else ()), said.get(vote.tie_voter, vote.tie_choice)]
    return next((pick for pick in picks if pick in tied), None)


@seeded
@given(votes(), st.randoms())
def test_a_vote_ends_the_same_in_any_order_of_its_ballots(vote, chance):
    opening, ballots = vote
    ends = result(after(opening, ballots, SECOND))

    assert result(after(opening, chance.sample(ballots, len(ballots)), SECOND)) == ends
    assert ends[0] != "open"


@seeded
@given(votes())
def test_a_vote_closes_on_a_choice_exactly_when_every_full_count_gives_it(vote):
    opening, ballots = vote
    said = {ballot.voter: ballot.choice for ballot in ballots}
    missing = [voter for voter in opening.voters if voter not in said]
    counts = {
        counted(opening, said | dict(zip(missing, rest, strict=True)))
        for rest in product(["x", "y", "w", "new"], repeat=len(missing))
    }
    state = after(opening, ballots)

    assert (state.choice if state.how in ("majority", "tie_breaker") else None) == (
        counts.pop() if len(counts) == 1 else None
    )


@pytest.mark.parametrize(
    ("tie", "chair", "ends"),
    [
        ({"tie_voter": "b"}, None, "y"),
        ({"tie_choice": "y"}, None, "y"),
        ({"tie_voter": "chair"}, "x", "x"),
        ({"tie_voter": "chair"}, "w", "default"),
        ({}, None, "default"),
    ],
)
def test_a_tie_goes_to_the_tie_breaker(tie, chair, ends):
    vote = VoteOpened(timeout=1, voters={"a": 0.1, "b": 0.3, "c": 0.2}, default="default", **tie)
    ballots = [
        CastBallot("a", "x"),
        CastBallot("c", "x"),
        CastBallot("b", "y"),
        *([CastBallot("chair", chair)] if chair else []),
    ]

    assert result(after(vote, ballots)) == ("decided", ends)


@seeded
@given(
    st.integers(1, 5),
    st.lists(st.dictionaries(st.sampled_from(NAMES), st.sampled_from(["p", "q", "r", None])), max_size=4),
    st.randoms(),
)
def test_a_consensus_commits_only_what_a_majority_of_one_term_is_for_in_any_order(size, terms, chance):
    opening = ConsensusOpened(timeout=1, members=list(NAMES[:size]), proposal="p", terms=3)

    def ends(order):
        said = [
            CastBallot(member, pick is not None, proposal=pick, term=term)
            for term, picks in enumerate(terms, 1)
            for member, pick in order(list(picks.items()))
        ]
        return after(opening, [MakeProposal("a", "q"), MakeProposal("a", "r"), *said], SECOND)

    state = ends(list)
    assert result(ends(lambda picks: chance.sample(picks, len(picks)))) == result(state)
    assert (state.phase != "open", state.term <= 3) == (True, True)
    picks = [pick for member, pick in [*terms, {}][state.term - 1].items() if member in opening.members]
    assert [each for each in "pqr" if picks.count(each) > size / 2] == (
        [state.choice] if state.choice else []
    )


@seeded
@given(
    st.dictionaries(st.sampled_from(NAMES), st.tuples(st.integers(1, 3), st.integers(0, 3))),
    st.integers(1, 3),
    st.randoms(),
)
def test_an_award_goes_down_the_qualifying_bids_in_one_order_and_then_ends(bids, rounds, chance):
    opening = AuctionOpened(timeout=1, rounds=rounds, default="escalate", require={"size": 1})
    said = [PlaceBid(name, cost, {"size": size}) for name, (cost, size) in bids.items()]
    state, winners = after(opening, chance.sample(said, len(said)), SECOND), []
    while state.phase == "decided":
        winners.append(state.choice)
        evolve(state, *decide(state, DeclineAuction(state.choice)), SECOND)
        settle(state, SECOND)

    assert winners == [
        name for _, name in sorted((cost, name) for name, (cost, size) in bids.items() if size)
    ]
    assert (settle(state, rounds * SECOND).phase, state.term) == ("escalated", rounds)
