"""This module holds the commands that list, create and revoke the HTTP server's access tokens."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

from rich.console import RenderableType
from typer import Argument, Option

from orchestrator import argument_parsing
from orchestrator.cli import flags, terminal
from orchestrator.cli.app_loader import open_database
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.cli.formatting import table_or, timestamp
from orchestrator.cli.terminal import show, text

if TYPE_CHECKING:
    from orchestrator import TokenStatus

TokenName = Annotated[
    str,
    Argument(metavar="NAME", help="The token's name. The event log records its holder's actions under it."),
]

commands = CommandSet(Panel.SERVE)
token_commands = commands.add_group(
    "token", "Create or revoke one access token.", "orchestrator token create ana --scope read"
)


@commands.add("orchestrator tokens")
def tokens(db: flags.Db = None, as_json: flags.Json = False) -> None:
    """List the HTTP server's access tokens."""
    with open_database(db) as app:
        show(app.tokens.list(), _render_tokens, as_json)


@token_commands.add("orchestrator token create ana --scope read --scope operate --expires 30d")
def create(
    name: TokenName,
    scopes: Annotated[
        list[str],
        Option(
            "--scope",
            metavar="SCOPE",
            help="What the token allows: read, work, signal or operate. Repeatable.",
        ),
    ],
    acts_as: Annotated[
        list[str] | None,
        Option("--acts-as", metavar="NAME", help="Another name that the holder may act under. Repeatable."),
    ] = None,
    sagas: Annotated[
        list[str] | None,
        Option("--saga", metavar="NAME", help="Restrict the token to this saga. Repeatable."),
    ] = None,
    queues: Annotated[
        list[str] | None,
        Option("--queue", metavar="NAME", help="Restrict the token to this queue. Repeatable."),
    ] = None,
    expires: Annotated[
        str | None,
        Option(metavar="WHEN", help="When the token expires: 30d, or 2026-03-01T09:30:00Z. Default: never."),
    ] = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Create an access token, and print it.

    The token cannot be shown again, because only its hash is stored.
    """
    scope_names: list[Any] = [scope.strip() for each in scopes for scope in each.split(",")]
    expiry = argument_parsing.age_or_time(expires, "--expires", "a duration such as 30d")
    with open_database(db) as app:
        secret = app.tokens.create(
            name, scope_names, expires=expiry, acts_as=acts_as or (), sagas=sagas, queues=queues
        )
    if as_json:
        terminal.print_json({"name": name, "token": secret})
    else:
        print(secret)
        terminal.print_note("Keep it now. Only its hash is stored.")


@token_commands.add("orchestrator token revoke ana")
def revoke(name: TokenName, db: flags.Db = None, as_json: flags.Json = False) -> None:
    """Revoke an access token, and end its web console sessions."""
    with open_database(db) as app:
        app.tokens.revoke(name)
        show(app.tokens.list(), lambda _: text(f"Token {name} is revoked."), as_json)


def _render_tokens(statuses: list[TokenStatus]) -> RenderableType:
    rows = [
        (
            each.name,
            ", ".join(each.scopes),
            ", ".join(each.acts_as),
            ", ".join(each.sagas or ["all"]),
            ", ".join(each.queues or ["all"]),
            "expired" if each.expired else timestamp(each.expires_at) if each.expires_at else "never",
            timestamp(each.created_at),
            each.created_by,
        )
        for each in statuses
    ]
    return table_or(
        "No tokens. `orchestrator token create NAME --scope read` makes one.",
        ("name", "scopes", "acts as", "sagas", "queues", "expires", "made", "by"),
        rows,
    )
