"""This module holds the pure rules of a vote.

The choice with the most weight wins as soon as no missing ballot could change that. A choice that is another
spelling of a known choice is refused, because the two would be counted separately.
"""

import json
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from fractions import Fraction
from typing import Any

from orchestrator.coordination.decisions import commands as decision_commands
from orchestrator.coordination.decisions.commands import CastBallot, as_fraction
from orchestrator.coordination.decisions.state import DecisionState
from orchestrator.errors import InvalidInput
from orchestrator.events.decisions import ESCALATE, BallotCast, DecisionMade, VoteOpened
from orchestrator.events.descriptions import list_names, show_choice
from orchestrator.events.types import Payload
from orchestrator.rules.seeds_and_hashes import same_value

# When spellings are compared, quotes and Markdown's emphasis are ignored. Signs are not ignored, because
# "C" and "C++" are two choices, as are 1 and -1.
_IGNORED_AROUND = " '\"`*_"
_IGNORED_AFTER = f"{_IGNORED_AROUND}.,;:!"
# This key stands for any choice that nobody has made yet. It is not the JSON of any value.
_UNSEEN = ""


def lookalike(choice: Any, known: Iterable[Any]) -> Any:
    """Returns the known choice of a vote that `choice` is another spelling of, as "Yes." is of "yes".

    Returns None if there is none, or if `choice` is itself among the `known` choices.
    """
    normalised = _normalised(choice)
    alike = [each for each in known if each is not None and _normalised(each) == normalised]
    return None if any(same_value(each, choice) for each in alike) else next(iter(alike), None)


def refuse_respelling(choice: Any, known: Iterable[Any], what: str, advice: str = "") -> None:
    """Raises `InvalidInput` if `choice` is another spelling of a known choice, as "Yes." is of "yes"."""
    if (meant := lookalike(choice, known)) is not None:
        raise InvalidInput(
            f"{what} is {show_choice(choice)}, which is another spelling of {show_choice(meant)}. "
            f"Give exactly that{advice}."
        )


def _normalised(choice: Any) -> str:
    text = choice if isinstance(choice, str) else json.dumps(choice, sort_keys=True, ensure_ascii=False)
    words = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return words.lstrip(_IGNORED_AROUND).rstrip(_IGNORED_AFTER) or words


def cast(state: DecisionState, vote: VoteOpened, command: CastBallot) -> list[Payload]:
    """Returns the event that records a ballot in a vote, or no event for a repeated ballot."""
    decision_commands.require_party(state, command.voter, electorate(vote), "voters")
    if events := decision_commands.ballot_events(state, command):
        check_choice(state, vote, command.choice, f"In {state.name}, the ballot of {command.voter!r}")
    return events


def check_choice(state: DecisionState, vote: VoteOpened, choice: Any, what: str) -> None:
    """Raises `InvalidInput` unless a choice is among the vote's `choices`.

    A vote without `choices` accepts anything except another spelling of its default, its tie choice or an
    earlier ballot.
    """
    if vote.choices:
        require_allowed(vote, choice, what)
    elif not vote.unchecked:
        default = None if vote.default == ESCALATE else vote.default
        known = default, vote.tie_choice, *(ballot.choice for ballot in state.current_ballots().values())
        refuse_respelling(choice, known, what, ", or open votes with choices= that name both")


def is_allowed(vote: VoteOpened, choice: Any) -> bool:
    """Returns whether a choice is among the vote's `choices`. A vote without `choices` allows any."""
    return not vote.choices or any(same_value(choice, each) for each in vote.choices)


def require_allowed(vote: VoteOpened, choice: Any, what: str) -> None:
    """Raises `InvalidInput` unless the vote's `choices` allow this choice."""
    if not is_allowed(vote, choice):
        meant = lookalike(choice, vote.choices)
        hint = "" if meant is None else f" Did you mean {show_choice(meant)}?"
        raise InvalidInput(
            f"{what} is {show_choice(choice)}, which is not one of the choices: "
            f"{list_names(vote.choices)}.{hint}"
        )


def electorate(vote: VoteOpened) -> list[str]:
    """Returns who may cast a ballot: the voters, and any outside tie-breaker, who counts only in a tie."""
    if vote.tie_voter is None or vote.tie_voter in vote.voters:
        return [*vote.voters]
    return [*vote.voters, vote.tie_voter]


def try_close(state: DecisionState, vote: VoteOpened, now_us: int) -> list[Payload]:
    """Returns the event that closes the vote if its outcome is certain or its time is up."""
    ballots, tally, uncast = state.current_ballots(), defaultdict[str, Fraction](Fraction), Fraction()
    for voter, weight in vote.voters.items():
        if voter in ballots:
            tally[_key(ballots[voter].choice)] += as_fraction(weight)
        else:
            uncast += as_fraction(weight)
    top = max(tally.values(), default=Fraction())
    leaders = sorted(key for key, weight in tally.items() if weight == top)
    silent = [name for name in electorate(vote) if name not in ballots]
    if len(leaders) == 1 and (made := _certain_win(vote, ballots, tally, leaders[0], uncast)):
        return [made]
    if not uncast:
        tie = (
            f"{' and '.join(show_choice(json.loads(key)) for key in leaders[:5])} are tied at {float(top):g}"
        )
        if pick := _break_tie(vote, ballots, leaders):
            why = f"{tie}, and {_tie_rule(vote, ballots)}."
            return [DecisionMade(choice=json.loads(pick), how="tie_breaker", why=why)]
        if not silent:
            return [
                decision_commands.default_outcome(
                    vote.default, "tie", f"{tie}, and no tie-breaker is for one of them."
                )
            ]
    if state.is_due(now_us):
        return [
            decision_commands.default_outcome(
                vote.default, "timeout", decision_commands.timeout_reason(state, silent)
            )
        ]
    return []


def _certain_win(
    vote: VoteOpened,
    ballots: dict[str, BallotCast],
    tally: dict[str, Fraction],
    leader: str,
    uncast: Fraction,
) -> DecisionMade | None:
    """Returns the event that declares the leading choice the winner of a vote, or None if that is too early.

    The leader must win even if every missing ballot goes to one rival.
    """
    weights = {_UNSEEN: Fraction()} | tally
    top = weights.pop(leader)
    if max(weights.values()) + uncast > top:
        return None
    could_tie = [rival for rival, weight in weights.items() if weight + uncast == top]
    if any(_break_tie(vote, ballots, (leader, rival)) != leader for rival in could_tie):
        return None
    choice, total = json.loads(leader), sum(tally.values(), uncast)
    why = f"{show_choice(choice)} has {float(top):g} of {float(total):g}"
    if could_tie:
        why = f"{why}, and a tie would go to it, since {_tie_rule(vote, ballots)}."
        return DecisionMade(choice=choice, how="tie_breaker", why=why)
    return DecisionMade(choice=choice, how="majority", why=f"{why}, and no other choice can reach that.")


def _break_tie(vote: VoteOpened, ballots: dict[str, BallotCast], tied: Collection[str]) -> str | None:
    pick = _key(ballots[vote.tie_voter].choice if vote.tie_voter in ballots else vote.tie_choice)
    return pick if pick in tied else None


def _tie_rule(vote: VoteOpened, ballots: dict[str, BallotCast]) -> str:
    if vote.tie_voter in ballots:
        return f"the ballot of {show_choice(vote.tie_voter)} breaks ties"
    return f"the choice for a tie is {show_choice(vote.tie_choice)}"


def _key(choice: Any) -> str:
    return json.dumps(choice, sort_keys=True)
