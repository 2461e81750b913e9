"""The commands about decisions."""

from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from orchestrator.cli.commands.parameters import (
    NEGATIVES,
    After,
    Db,
    ExpectedVersion,
    Json,
    Limit,
    Prefix,
    Timeout,
)

cli = typer.Typer()
decision = typer.Typer(help="Open a vote, a consensus or an auction, take part in one, or explain one.")
cli.add_typer(decision, name="decision")

_CHOICE = "JSON, or else it is taken as text."

Id = Annotated[str, Argument(metavar="ID", help="The decision's id.")]
Name = Annotated[str, Argument(metavar="NAME", help="Who says so.")]
Choice = Annotated[str, Argument(metavar="CHOICE", help=_CHOICE)]
Within = Annotated[
    str, Option("--timeout", metavar="D", help="How long it stays open, such as 500ms or 30s.")
]
Reason = Annotated[str, Option(help="Kept in the log.")]
Authorities = Annotated[
    list[str] | None, Option("--authority", metavar="NAME", help="May override it. Repeat in order of rank.")
]
Subject = Annotated[str | None, Option(metavar="JSON|@FILE", help="What it is about.")]


def _figures(flag: str, help: str) -> Any:
    return Option(flag, metavar="NAME=VALUE", help=f"{help} May be repeated.")


@cli.command()
def decisions(
    prefix: Prefix = "",
    state: Annotated[Literal["open", "decided", "escalated", "withdrawn"] | None, Option()] = None,
    kind: Annotated[Literal["vote", "consensus", "auction"] | None, Option()] = None,
    after: After = None,
    limit: Limit = 100,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List votes, consensus and auctions, by id."""
    from orchestrator.cli.actions import voting

    voting.listing(db, prefix, state, kind, after, limit, as_json)


@decision.command()
def show(
    id: Id,
    wait: Annotated[bool, Option("--wait", help="First wait until it is no longer open.")] = False,
    timeout: Timeout = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show how it stands, and who said what, when and why."""
    from orchestrator.cli.actions import voting

    voting.explain(db, id, wait, timeout, as_json)


@decision.command()
def vote(
    id: Id,
    voters: Annotated[list[str], Option("--voter", metavar="NAME[=WEIGHT]", help="May be repeated.")],
    timeout: Within,
    default: Annotated[str, Option(metavar="CHOICE", help="Without an outcome in time. Or: escalate.")],
    choices: Annotated[
        list[str] | None, Option("--choice", metavar="CHOICE", help="What a ballot may say. May be repeated.")
    ] = None,
    tie_breaker: Annotated[str | None, Option(metavar="NAME", help="Whose ballot decides a tie.")] = None,
    tie_choice: Annotated[str | None, Option(metavar="CHOICE", help="Wins a tie that it is part of.")] = None,
    authorities: Authorities = None,
    subject: Subject = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Open a vote, which goes to the choice with the most weight."""
    from orchestrator.cli.actions import voting

    common = voting.Common(db, id, timeout, authorities, subject, as_json)
    voting.vote(common, voters, default, choices, tie_breaker, tie_choice)


@decision.command()
def consensus(
    id: Id,
    members: Annotated[list[str], Option("--member", metavar="NAME", help="May be repeated.")],
    proposal: Annotated[str, Option(metavar="CHOICE", help=_CHOICE)],
    timeout: Within,
    terms: Annotated[int, Option(metavar="N", help="How often split members may vote.")] = 3,
    authorities: Authorities = None,
    subject: Subject = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Open a consensus, which needs more than half of its members."""
    from orchestrator.cli.actions import voting
    from orchestrator.cli.inputs import flags

    common = voting.Common(db, id, timeout, authorities, subject, as_json)
    common.open("consensus", members=members, proposal=flags.choice(proposal, "--proposal"), terms=terms)


@decision.command()
def auction(
    id: Id,
    timeout: Within,
    require: Annotated[list[str] | None, _figures("--require", "The least of an offer.")] = None,
    score: Annotated[list[str] | None, _figures("--score", "The factor of cost or of an offer.")] = None,
    bidders: Annotated[list[str] | None, Option("--bidder", metavar="NAME", help="Default: anyone.")] = None,
    rounds: Annotated[int, Option(metavar="N")] = 1,
    default: Annotated[str, Option(metavar="NAME|null", help="If no bid qualifies.")] = "escalate",
    task: Annotated[str | None, Option(metavar="NAME", help="Pin a task to the winner.")] = None,
    queue: Annotated[str, Option(metavar="Q", help="That task's.")] = "default",
    accept_within: Annotated[str, Option(metavar="D", help="The winner's time to claim it.")] = "30s",
    authorities: Authorities = None,
    subject: Subject = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Open an auction, which goes to the lowest bid that qualifies."""
    from orchestrator import durations
    from orchestrator.cli.actions import voting
    from orchestrator.cli.inputs import flags

    voting.Common(db, id, timeout, authorities, subject, as_json).open(
        "auction",
        require=flags.named(require, "--require"),
        score=flags.named(score, "--score"),
        bidders=bidders or (),
        rounds=rounds,
        default=None if default == "null" else default,
        task=task,
        queue=queue,
        accept_within=durations.parse(accept_within, "--accept-within"),
    )


@decision.command(context_settings=NEGATIVES)
def cast(
    id: Id,
    voter: Name,
    choice: Choice,
    reason: Reason = "",
    proposal: Annotated[str | None, Option(metavar="CHOICE", help="The rival that true is for.")] = None,
    term: Annotated[int | None, Option(metavar="N", help="Refuse if this term is over.")] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Cast a ballot. In a consensus it is true or false."""
    from orchestrator.cli.actions import voting
    from orchestrator.cli.inputs import flags

    rival = None if proposal is None else flags.choice(proposal, "--proposal")
    with voting.taking_part(db, [id, voter, choice], as_json) as it:
        it.cast(voter, flags.choice(choice, "CHOICE"), reason=reason, proposal=rival, term=term)


@decision.command()
def propose(
    id: Id, by: Name, proposal: Choice, reason: Reason = "", db: Db = None, as_json: Json = False
) -> None:
    """Put up a rival proposal in a consensus."""
    from orchestrator.cli.actions import voting
    from orchestrator.cli.inputs import flags

    with voting.taking_part(db, [id], as_json) as it:
        it.propose(by, flags.choice(proposal, "CHOICE"), reason=reason)


@decision.command(context_settings=NEGATIVES)
def bid(
    id: Id,
    bidder: Name,
    cost: Annotated[str, Argument(metavar="COST")],
    offers: Annotated[list[str] | None, _figures("--offer", "A number, true, false or text.")] = None,
    reason: Reason = "",
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Make one sealed bid."""
    from orchestrator.cli.actions import voting
    from orchestrator.cli.inputs import flags

    with voting.taking_part(db, [id, bidder, cost], as_json) as it:
        it.bid(bidder, flags.choice(cost, "COST"), reason=reason, **voting.offers(offers))


@decision.command()
def decline(id: Id, bidder: Name, reason: Reason = "", db: Db = None, as_json: Json = False) -> None:
    """Give up an auction's award, which passes to the runner-up."""
    from orchestrator.cli.actions import voting

    with voting.taking_part(db, [id], as_json) as it:
        it.decline(bidder, reason=reason)


@decision.command(context_settings=NEGATIVES)
def override(
    id: Id,
    by: Name,
    choice: Choice,
    reason: Reason,
    expected_version: ExpectedVersion = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Set the outcome, as one of its authorities."""
    from orchestrator.cli.actions import voting
    from orchestrator.cli.inputs import flags

    with voting.taking_part(db, [id, by, choice], as_json) as it:
        chosen = choice if it.status().kind == "auction" else flags.choice(choice, "CHOICE")
        it.override(by, chosen, reason=reason, expected_version=expected_version)
