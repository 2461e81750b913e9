"""A vote goes to the choice with the most weight, as soon as no missing ballot could change that."""

import json
from collections import defaultdict
from collections.abc import Collection
from fractions import Fraction
from typing import Any

from orchestrator.events.decisions import BallotCast, DecisionMade, VoteOpened
from orchestrator.events.types import Payload
from orchestrator.rules.decisions import basics
from orchestrator.rules.decisions.basics import exactly, shown
from orchestrator.rules.decisions.commands import Cast
from orchestrator.rules.decisions.state import DecisionState

# Stands for any choice that nobody has made yet. It is no value's JSON.
_UNSEEN = ""


def cast(state: DecisionState, vote: VoteOpened, command: Cast) -> list[Payload]:
    basics.require_party(state, command.voter, electorate(vote), "voters")
    return basics.ballot(state, command)


def electorate(vote: VoteOpened) -> list[str]:
    """A tie-breaker who is not a voter may cast a ballot too, which counts only in a tie."""
    outsider = isinstance(vote.tie_breaker, str) and vote.tie_breaker not in vote.voters
    return [*vote.voters, *([vote.tie_breaker] if outsider else [])]


def judge(state: DecisionState, vote: VoteOpened, now_us: int) -> list[Payload]:
    ballots, tally, uncast = state.cast(), defaultdict[str, Fraction](Fraction), Fraction()
    for voter, weight in vote.voters.items():
        if voter in ballots:
            tally[_key(ballots[voter].choice)] += exactly(weight)
        else:
            uncast += exactly(weight)
    top = max(tally.values(), default=Fraction())
    leaders = sorted(key for key, weight in tally.items() if weight == top)
    silent = [name for name in electorate(vote) if name not in ballots]
    if len(leaders) == 1 and (made := _lead(vote, ballots, tally, leaders[0], uncast)):
        return [made]
    if not uncast:
        tie = f"{' and '.join(shown(json.loads(key)) for key in leaders[:5])} are tied at {float(top):g}"
        if pick := _break_tie(vote, ballots, leaders):
            why = f"{tie}, and the tie-breaker is {shown(vote.tie_breaker)}."
            return [DecisionMade(choice=json.loads(pick), how="tie_breaker", why=why)]
        if not silent:
            return [basics.by_default(vote.default, "tie", f"{tie}, and no tie-breaker is for one of them.")]
    if state.is_due(now_us):
        return [basics.by_default(vote.default, "timeout", basics.out_of_time(state, silent))]
    return []


def _lead(
    vote: VoteOpened,
    ballots: dict[str, BallotCast],
    tally: dict[str, Fraction],
    leader: str,
    uncast: Fraction,
) -> DecisionMade | None:
    """A rival does best if every missing ballot goes to it."""
    weights = {_UNSEEN: Fraction()} | tally
    top = weights.pop(leader)
    if max(weights.values()) + uncast > top:
        return None
    level = [rival for rival, weight in weights.items() if weight + uncast == top]
    if any(_break_tie(vote, ballots, (leader, rival)) != leader for rival in level):
        return None
    choice, total = json.loads(leader), sum(tally.values(), uncast)
    why = f"{shown(choice)} has {float(top):g} of {float(total):g}"
    if level:
        why = f"{why}, and a tie would go to it, since the tie-breaker is {shown(vote.tie_breaker)}."
        return DecisionMade(choice=choice, how="tie_breaker", why=why)
    return DecisionMade(choice=choice, how="majority", why=f"{why}, and no other choice can reach that.")


def _break_tie(vote: VoteOpened, ballots: dict[str, BallotCast], tied: Collection[str]) -> str | None:
    """By the tie-breaker's ballot. One that is not a voter, and has cast none, may be a choice itself."""
    breaker = vote.tie_breaker
    name = breaker if isinstance(breaker, str) else None
    if name is not None and name in ballots:
        pick = ballots[name].choice
    else:
        pick = None if name in vote.voters else breaker
    return _key(pick) if _key(pick) in tied else None


def _key(choice: Any) -> str:
    return json.dumps(choice, sort_keys=True)
