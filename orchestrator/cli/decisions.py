"""This module holds the commands that open, take part in and show votes, consensus and auctions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, Literal

from rich.console import Group, RenderableType
from rich.text import Text
from typer import Argument, Option

from orchestrator import durations
from orchestrator.cli import flags, terminal
from orchestrator.cli.app_loader import open_database
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.cli.formatting import coloured, field_list, short_json, table, table_or, timestamp
from orchestrator.cli.terminal import text
from orchestrator.errors import InvalidInput
from orchestrator.text import name_with_actor

if TYPE_CHECKING:
    from orchestrator import Decision, DecisionStatus, Orchestrator, Remark

DecisionId = Annotated[str, Argument(metavar="ID", help="The decision's id.")]
Participant = Annotated[str, Argument(metavar="NAME", help="The name of the participant who is acting.")]
Choice = Annotated[str, Argument(metavar="CHOICE", help="The choice, as JSON or as plain text.")]
OpenFor = Annotated[
    str, Option("--timeout", metavar="DURATION", help="How long the decision stays open, such as 30s.")
]
Authorities = Annotated[
    list[str] | None,
    Option(
        "--authority",
        metavar="NAME",
        help="Someone who may override the outcome. Repeatable, with the highest rank first.",
    ),
]
Subject = Annotated[str | None, Option(metavar="JSON|@FILE", help="What the decision is about.")]

commands = CommandSet(Panel.COORDINATION)
decision_commands = commands.add_group(
    "decision", "Open one decision, take part in it, or show it.", "orchestrator decision show release"
)


@commands.add("orchestrator decisions --state open")
def decisions(
    prefix: flags.Prefix = "",
    state: Annotated[
        Literal["open", "decided", "escalated", "withdrawn"] | None,
        Option("--state", metavar="STATE", help="Filter by state: open, decided, escalated or withdrawn."),
    ] = None,
    kind: Annotated[
        Literal["vote", "consensus", "auction"] | None,
        Option("--kind", metavar="KIND", help="Filter by kind: vote, consensus or auction."),
    ] = None,
    after: flags.AfterId = None,
    limit: flags.Limit = 100,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """List decisions: votes, consensus and auctions."""
    with open_database(db) as app:
        page = app.decisions.list(prefix, state=state, kind=kind, after=after, limit=limit)
    terminal.show(page, _render_decisions, as_json)
    terminal.hint_next_page(page, limit, as_json)


@decision_commands.add("orchestrator decision show release")
def show(
    id: DecisionId,
    wait: Annotated[bool, Option("--wait", help="First wait until the decision is no longer open.")] = False,
    timeout: flags.Timeout = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Show a vote, consensus or auction, and who said what and why."""
    with open_database(db) as app:
        decision = app.decisions.get(id)
        status = decision.wait(flags.duration(timeout, "--timeout")) if wait or timeout else decision.status()
        remarks = decision.explain()
    terminal.show(asdict(status) | {"remarks": remarks}, lambda _: _render_history(status, remarks), as_json)


@decision_commands.add(
    "orchestrator decision vote release --voter ana=2 --voter ben\n"
    "--timeout 1h --default hold --authority cto"
)
def vote(
    id: DecisionId,
    voters: Annotated[
        list[str],
        Option("--voter", metavar="NAME[=WEIGHT]", help="A voter, whose weight defaults to 1. Repeatable."),
    ],
    timeout: OpenFor,
    default: Annotated[
        str,
        Option(
            metavar="CHOICE", help="The outcome if none is reached in time, or escalate to ask an operator."
        ),
    ],
    choices: Annotated[
        list[str] | None,
        Option("--choice", metavar="CHOICE", help="A choice that voters may make. Repeatable. Default: any."),
    ] = None,
    tie_breaker: Annotated[str | None, Option(metavar="NAME", help="The voter who decides a tie.")] = None,
    tie_choice: Annotated[
        str | None, Option(metavar="CHOICE", help="The choice that wins any tie that it is part of.")
    ] = None,
    authorities: Authorities = None,
    subject: Subject = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Open a vote, in which the choice with the most weight wins."""
    weighted = [each if "=" in each else f"{each}=1" for each in voters]
    settings: dict[str, Any] = {
        "voters": flags.named_values(weighted, "--voter", last=True),
        "default": flags.json_or_text(default, "--default"),
        "choices": [flags.json_or_text(each, "--choice") for each in choices] if choices else None,
        "tie_breaker": tie_breaker,
        "tie_choice": None if tie_choice is None else flags.json_or_text(tie_choice, "--tie-choice"),
    }
    with open_database(db) as app:
        decision = app.decisions.vote(id, **settings, **_common_settings(app, timeout, authorities, subject))
        terminal.show(decision.status(), render_decision, as_json)


@decision_commands.add(
    "orchestrator decision consensus design --proposal postgres\n"
    "--member ana --member ben --member cy --timeout 1h"
)
def consensus(
    id: DecisionId,
    members: Annotated[list[str], Option("--member", metavar="NAME", help="A member. Repeatable.")],
    proposal: Annotated[str, Option(metavar="CHOICE", help="The first proposal, as JSON or as plain text.")],
    timeout: OpenFor,
    terms: Annotated[
        int, Option(metavar="N", help="The most rounds of voting, if the members are split.")
    ] = 3,
    authorities: Authorities = None,
    subject: Subject = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Open a consensus, in which a majority must back a proposal."""
    proposed = flags.json_or_text(proposal, "--proposal")
    with open_database(db) as app:
        common = _common_settings(app, timeout, authorities, subject)
        decision = app.decisions.consensus(id, members=members, proposal=proposed, terms=terms, **common)
        terminal.show(decision.status(), render_decision, as_json)


@decision_commands.add("orchestrator decision auction render --timeout 1m --require gpus=2")
def auction(
    id: DecisionId,
    timeout: OpenFor,
    require: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="The least that a bid must offer to qualify. Repeatable."),
    ] = None,
    score: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=VALUE", help="The weight of cost, or of an offer, in a bid's score. Repeatable."
        ),
    ] = None,
    bidders: Annotated[
        list[str] | None,
        Option("--bidder", metavar="NAME", help="Someone who may bid. Repeatable. Default: anyone."),
    ] = None,
    rounds: Annotated[int, Option(metavar="N", help="The most rounds of bidding.")] = 1,
    default: Annotated[
        str,
        Option(metavar="NAME|null", help="The winner if no bid qualifies, or escalate to ask an operator."),
    ] = "escalate",
    task: Annotated[
        str | None, Option(metavar="NAME", help="Create a task of this name that only the winner can claim.")
    ] = None,
    queue: Annotated[str, Option(metavar="NAME", help="The queue of the winner's task.")] = "default",
    accept_within: Annotated[
        str, Option(metavar="DURATION", help="How long the winner has to claim the task.")
    ] = "30s",
    authorities: Authorities = None,
    subject: Subject = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Open an auction. By default, the lowest qualifying bid wins."""
    settings: dict[str, Any] = {
        "require": flags.named_values(require, "--require"),
        "score": flags.named_values(score, "--score"),
        "bidders": bidders or (),
        "rounds": rounds,
        "default": None if default == "null" else default,
        "task": task,
        "queue": queue,
        "accept_within": durations.parse(accept_within, "--accept-within"),
    }
    with open_database(db) as app:
        common = _common_settings(app, timeout, authorities, subject)
        terminal.show(app.decisions.auction(id, **settings, **common).status(), render_decision, as_json)


@decision_commands.add(
    "orchestrator decision cast release ben ship --reason 'The tests pass'", takes_negatives=True
)
def cast(
    id: DecisionId,
    voter: Participant,
    choice: Choice,
    reason: flags.Reason = "",
    proposal: Annotated[
        str | None, Option(metavar="CHOICE", help="In a consensus: the rival proposal that you agree to.")
    ] = None,
    term: Annotated[
        int | None, Option(metavar="N", help="Cast the ballot only if this round of voting is still open.")
    ] = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Cast a ballot in a vote or a consensus.

    In a consensus, the choice is true to agree or false to disagree.
    """
    rival = None if proposal is None else flags.json_or_text(proposal, "--proposal")
    flags.reject_unknown(id, voter, choice)
    with _acting_on(db, id, as_json) as decision:
        decision.cast(voter, flags.json_or_text(choice, "CHOICE"), reason=reason, proposal=rival, term=term)


@decision_commands.add("orchestrator decision propose design ben sqlite --reason 'It is simpler'")
def propose(
    id: DecisionId,
    by: Participant,
    proposal: Choice,
    reason: flags.Reason = "",
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Make a rival proposal in a consensus."""
    flags.reject_unknown(id)
    with _acting_on(db, id, as_json) as decision:
        decision.propose(by, flags.json_or_text(proposal, "CHOICE"), reason=reason)


@decision_commands.add("orchestrator decision bid render agent-1 12.5 --offer gpus=4", takes_negatives=True)
def bid(
    id: DecisionId,
    bidder: Participant,
    cost: Annotated[str, Argument(metavar="COST", help="The bid's cost, as a number.")],
    offers: Annotated[
        list[str] | None,
        Option(
            "--offer",
            metavar="NAME=VALUE",
            help="What the bidder offers: a number, true, false or text. Repeatable.",
        ),
    ] = None,
    reason: flags.Reason = "",
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Make a sealed bid in an auction."""
    flags.reject_unknown(id, bidder, cost)
    with _acting_on(db, id, as_json) as decision:
        decision.bid(bidder, flags.json_or_text(cost, "COST"), reason=reason, **_parse_offers(offers))


@decision_commands.add("orchestrator decision decline render agent-1 --reason 'I am busy'")
def decline(
    id: DecisionId,
    bidder: Participant,
    reason: flags.Reason = "",
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Turn down an auction that you won, in favour of the runner-up."""
    flags.reject_unknown(id)
    with _acting_on(db, id, as_json) as decision:
        decision.decline(bidder, reason=reason)


@decision_commands.add(
    "orchestrator decision override release cto hold --reason 'Code freeze'", takes_negatives=True
)
def override(
    id: DecisionId,
    by: Participant,
    choice: Choice,
    reason: flags.Reason,
    expected_version: flags.ExpectedVersion = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Override the outcome of a vote, consensus or auction.

    Only someone who was named with --authority when it was opened may do this.
    """
    flags.reject_unknown(id, by, choice)
    with _acting_on(db, id, as_json) as decision:
        # An auction's outcome is a bidder's name, which is text even if it looks like a number.
        outcome = choice if decision.status().kind == "auction" else flags.json_or_text(choice, "CHOICE")
        decision.override(by, outcome, reason=reason, expected_version=expected_version)


def render_decision(status: DecisionStatus) -> RenderableType:
    """Formats the state of one vote, consensus or auction as a list of fields."""
    answered = {each.voter for each in status.ballots if each.term == status.term}
    answered |= {each.bidder for each in status.bids if each.term == status.term}
    awaited = [name for name in status.parties if name not in answered] if status.state == "open" else []
    delegated = [name_with_actor(each.voter, each.via) for each in status.ballots if each.via]
    delegated += [name_with_actor(each.bidder, each.via) for each in status.bids if each.via]
    return field_list(
        [
            (status.kind, status.id),
            ("state", _state_text(status) + text(f" at version {status.version}")),
            ("subject", status.subject is not None and short_json(status.subject)),
            ("term", status.term > 1 and status.term),
            ("require", status.require and short_json(status.require)),
            ("score", status.score and short_json(status.score)),
            ("choices", ", ".join(map(short_json, status.choices))),
            ("proposals", ", ".join(map(short_json, status.proposals))),
            ("choice", _outcome_text(status)),
            ("how", status.how and f"{status.how}: {status.why}"),
            ("closes", status.deadline and timestamp(status.deadline, "milliseconds")),
            ("for others", ", ".join(delegated)),
            ("waiting for", ", ".join(map(repr, awaited))),
            ("task", status.task_id),
        ]
    )


def _common_settings(
    app: Orchestrator, timeout: str, authorities: list[str] | None, subject: str | None
) -> dict[str, Any]:
    """Parses the flags that votes, consensus and auctions all have into keyword arguments."""
    from orchestrator.app import internal_api

    return {
        "timeout": durations.parse(timeout, "--timeout"),
        "authorities": authorities or (),
        "subject": flags.json_value(subject, internal_api.max_value_bytes(app), "--subject"),
    }


def _parse_offers(pairs: list[str] | None) -> dict[str, Any]:
    from orchestrator.app import internal_api

    offers = flags.named_values(pairs, "--offer")
    if reserved := offers.keys() & internal_api.RESERVED_OFFER_NAMES:
        raise InvalidInput(f"An offer cannot be named {min(reserved)!r}.")
    return offers


@contextmanager
def _acting_on(db: str | None, decision_id: str, as_json: bool) -> Iterator[Decision]:
    """Yields a vote, consensus or auction for a command to act on, and then prints its new state."""
    with open_database(db) as app:
        decision = app.decisions.get(decision_id)
        yield decision
        terminal.show(decision.status(), render_decision, as_json)


def _render_decisions(page: Sequence[DecisionStatus]) -> RenderableType:
    rows = [
        (each.id, each.kind, _state_text(each), _outcome_text(each), each.how, timestamp(each.opened_at))
        for each in page
    ]
    return table_or("No decisions.", ("decision", "kind", "state", "choice", "how", "opened"), rows)


def _render_history(status: DecisionStatus, remarks: Sequence[Remark]) -> RenderableType:
    rows = [
        (
            timestamp(each.at, "milliseconds"),
            each.by and name_with_actor(each.by, each.via),
            each.what,
            each.reason,
        )
        for each in remarks
    ]
    return Group(
        render_decision(status), Text(), table(("when", "who", "what", "why"), rows, no_wrap=["when"])
    )


def _state_text(status: DecisionStatus) -> Text:
    # `coloured` would make "open" red, which is right for a circuit breaker but not for a decision.
    return text("open", "cyan") if status.state == "open" else coloured(status.state)


def _outcome_text(status: DecisionStatus) -> str | None:
    return short_json(status.choice) if status.state == "decided" else None
