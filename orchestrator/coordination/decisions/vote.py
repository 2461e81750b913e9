"""A vote goes to the choice with the most weight, as soon as no missing ballot could change that.

MERGED: Refuses a choice that is another spelling of a known one, and so would be counted apart from it.
"""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from fractions import Fraction
from typing import Any

from orchestrator.coordination.decisions import commands as decision_commands
from orchestrator.coordination.decisions.commands import CastBallot, exactly, listed, shown
from orchestrator.coordination.decisions.state import DecisionState
from orchestrator.errors import InvalidInput
from orchestrator.events.decisions import ESCALATE, BallotCast, DecisionMade, VoteOpened
from orchestrator.events.types import Payload
from orchestrator.rules.derived_keys import same_value

# Quotes and Markdown's emphasis. Signs are not among them: "C" and "C++" are two choices, as are 1 and -1.
_AROUND = " '\"`*_"
_AFTER = f"{_AROUND}.,;:!"


def lookalike(choice: Any, known: Iterable[Any]) -> Any:
    """The known choice that differs from it only in spelling. None if there is none, or it is known too."""
    folded = _folded(choice)
    alike = [each for each in known if each is not None and _folded(each) == folded]
    return None if any(same_value(each, choice) for each in alike) else next(iter(alike), None)


def check(choice: Any, known: Iterable[Any], what: str, advice: str = "") -> None:
    if (meant := lookalike(choice, known)) is not None:
        raise InvalidInput(
            f"{what} is {shown(choice)}, which is another spelling of {shown(meant)}. "
            f"Give exactly that{advice}."
        )


def _folded(choice: Any) -> str:
    text = choice if isinstance(choice, str) else json.dumps(choice, sort_keys=True, ensure_ascii=False)
    words = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return words.lstrip(_AROUND).rstrip(_AFTER) or words


# Stands for any choice that nobody has made yet. It is no value's JSON.
_UNSEEN = ""


def cast(state: DecisionState, vote: VoteOpened, command: CastBallot) -> list[Payload]:
    decision_commands.require_party(state, command.voter, electorate(vote), "voters")
    if events := decision_commands.ballot(state, command):
        check_choice(state, vote, command.choice, f"In {state.name}, the ballot of {command.voter!r}")
    return events


def check_choice(state: DecisionState, vote: VoteOpened, choice: Any, what: str) -> None:
    """It must be among `choices`. Without those, it must not respell one that the vote knows."""
    if vote.choices:
        require_allowed(vote, choice, what)
    elif not vote.unchecked:
        default = None if vote.default == ESCALATE else vote.default
        known = default, vote.tie_choice, *(ballot.choice for ballot in state.cast().values())
        check(choice, known, what, ", or open votes with choices= that name both")


def is_allowed(vote: VoteOpened, choice: Any) -> bool:
    return not vote.choices or any(same_value(choice, each) for each in vote.choices)


def require_allowed(vote: VoteOpened, choice: Any, what: str) -> None:
    if not is_allowed(vote, choice):
        meant = lookalike(choice, vote.choices)
        hint = "" if meant is None else f" Did you mean {shown(meant)}?"
        raise InvalidInput(
            f"{what} is {shown(choice)}, which is not one of the choices: {listed(vote.choices)}.{hint}"
        )


def electorate(vote: VoteOpened) -> list[str]:
    """A `tie_voter` who is not among the voters may cast a ballot too, which counts only in a tie."""
    if vote.tie_voter is None or vote.tie_voter in vote.voters:
        return [*vote.voters]
    return [*vote.voters, vote.tie_voter]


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
            why = f"{tie}, and {_tie_rule(vote, ballots)}."
            return [DecisionMade(choice=json.loads(pick), how="tie_breaker", why=why)]
        if not silent:
            return [
                decision_commands.by_default(
                    vote.default, "tie", f"{tie}, and no tie-breaker is for one of them."
                )
            ]
    if state.is_due(now_us):
        return [
            decision_commands.by_default(
                vote.default, "timeout", decision_commands.out_of_time(state, silent)
            )
        ]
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
        why = f"{why}, and a tie would go to it, since {_tie_rule(vote, ballots)}."
        return DecisionMade(choice=choice, how="tie_breaker", why=why)
    return DecisionMade(choice=choice, how="majority", why=f"{why}, and no other choice can reach that.")


def _break_tie(vote: VoteOpened, ballots: dict[str, BallotCast], tied: Collection[str]) -> str | None:
    pick = _key(ballots[vote.tie_voter].choice if vote.tie_voter in ballots else vote.tie_choice)
    return pick if pick in tied else None


def _tie_rule(vote: VoteOpened, ballots: dict[str, BallotCast]) -> str:
    if vote.tie_voter in ballots:
        return f"the ballot of {shown(vote.tie_voter)} breaks ties"
    return f"the choice for a tie is {shown(vote.tie_choice)}"


def _key(choice: Any) -> str:
    return json.dumps(choice, sort_keys=True)
