"""This module holds the commands about markers, which are keys that agents claim to settle who does a job."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from rich.console import Group, RenderableType
from typer import Argument, Option

from orchestrator import durations
from orchestrator.cli import flags, terminal
from orchestrator.cli.app_loader import open_database
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.cli.formatting import table, table_or, timestamp
from orchestrator.cli.terminal import show, text
from orchestrator.text import name_with_actor

if TYPE_CHECKING:
    from orchestrator import Marker

MarkerKey = Annotated[str, Argument(metavar="KEY", help="The marker's key.")]
Agent = Annotated[str, Argument(metavar="AGENT", help="The name of the agent that the claim belongs to.")]

commands = CommandSet(Panel.COORDINATION)
marker_commands = commands.add_group(
    "marker", "Claim or release one marker.", "orchestrator marker claim ticket/42 agent-1"
)


@commands.add("orchestrator markers ticket/")
def markers(
    prefix: flags.Prefix = "",
    count: flags.Count = False,
    after: flags.AfterKey = None,
    limit: flags.Limit = 100,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """List markers, which agents claim to settle who does a job.

    Several agents can claim the same marker, and one of them is the winner. Only markers that have a claim
    are listed.
    """
    with open_database(db) as app:
        if count:
            show(app.markers.count(prefix), text, as_json)
            return
        page = app.markers.list(prefix, after=after, limit=limit)
    show(page, _render_markers, as_json)
    terminal.hint_next_page(page, limit, as_json, lambda each: each.key)


@marker_commands.add("orchestrator marker claim ticket/42 agent-1 --ttl 5m")
def claim(
    key: MarkerKey,
    agent: Agent,
    ttl: Annotated[
        str, Option(metavar="DURATION", help="How long the claim lasts unless it is renewed.")
    ] = "30s",
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> int:
    """Claim a marker (a key that agents compete for), or renew a claim.

    If another agent holds the marker, this claim waits in line behind it and the command exits with 3.
    """
    with open_database(db) as app:
        marker = app.markers.claim(key, agent, ttl=durations.parse(ttl, "--ttl"))
    show(marker, _render_marker, as_json)
    return 0 if marker.winner == agent else 3


@marker_commands.add("orchestrator marker release ticket/42 agent-1")
def release(key: MarkerKey, agent: Agent, db: flags.Db = None, as_json: flags.Json = False) -> None:
    """Give up an agent's claim on a marker (a key that agents compete for)."""
    with open_database(db) as app:
        show(app.markers.release(key, agent), _render_marker, as_json)


def _render_marker(marker: Marker) -> RenderableType:
    rows = [
        (name_with_actor(each.agent, each.via), each.sequence, timestamp(each.expires_at))
        for each in marker.claims
    ]
    if not rows:
        return text(f"Nobody claims {marker.key}.")
    return Group(
        text(f"The winner of {marker.key} is {marker.winner}."), table(("agent", "sequence", "expires"), rows)
    )


def _render_markers(page: Sequence[Marker]) -> RenderableType:
    winners = [(marker, marker.claims[0]) for marker in page if marker.claims]
    rows = [
        (
            marker.key,
            name_with_actor(winner.agent, winner.via),
            len(marker.claims),
            timestamp(winner.expires_at),
        )
        for marker, winner in winners
    ]
    return table_or("No marker is claimed.", ("key", "winner", "claims", "winner's expires"), rows)
