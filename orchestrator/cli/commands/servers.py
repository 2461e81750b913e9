"""The commands that serve, and those about tokens."""

from typing import Annotated

import typer
from typer import Argument, Option

from orchestrator.cli.commands.parameters import Db, Json, Policies

cli = typer.Typer()
token = typer.Typer(help="Make or revoke a token for the server.")
cli.add_typer(token, name="token")

AnyApp = Annotated[str | None, Argument(metavar="[APP]", help="Its sagas can then be started by name.")]
Work = Annotated[bool, Option("--work", help="Run APP's steps in this process too.")]
TokenName = Annotated[
    str, Argument(metavar="NAME", help="Who it is for. The log has it as their events' actor.")
]


@cli.command()
def serve(
    app: AnyApp = None,
    host: Annotated[str, Option(metavar="H", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="P", help="0 takes a free one.")] = 8000,
    hosts: Annotated[
        list[str] | None,
        Option(
            "--allow-host", metavar="NAME", help="A name that it answers to. Default: ORCHESTRATOR_HOSTS."
        ),
    ] = None,
    work: Work = False,
    policies: Policies = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Serve the console, the HTTP API, MCP and metrics."""
    from orchestrator.cli.actions import hosting

    hosting.serve(hosting.Target(app, db, policies, work), host, port, hosts or [], as_json)


@cli.command()
def mcp(
    app: AnyApp = None, work: Work = False, policies: Policies = None, db: Db = None, as_json: Json = False
) -> None:
    """Serve MCP over standard input and output. Over HTTP, `serve` has it at /mcp."""
    from orchestrator.cli.actions import hosting

    hosting.speak_mcp(hosting.Target(app, db, policies, work))


@cli.command()
def tokens(db: Db = None, as_json: Json = False) -> None:
    """List the server's tokens."""
    from orchestrator.cli.actions import access

    access.listed(db, as_json)


@token.command()
def create(
    name: TokenName,
    scopes: Annotated[
        list[str], Option("--scope", metavar="S", help="read, work, signal or operate. Repeatable.")
    ],
    acts_as: Annotated[
        list[str] | None,
        Option("--acts-as", metavar="NAME", help="Another name that it may act in. Repeatable."),
    ] = None,
    sagas: Annotated[
        list[str] | None, Option("--saga", metavar="NAME", help="Narrow it to this saga. Repeatable.")
    ] = None,
    queues: Annotated[
        list[str] | None, Option("--queue", metavar="NAME", help="Narrow it to this queue. Repeatable.")
    ] = None,
    expires: Annotated[
        str | None, Option(metavar="WHEN", help="A duration such as 30d, or a time with its zone.")
    ] = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Make a token, and print it. Only its hash is kept."""
    from orchestrator.cli.actions import access

    access.create(db, name, scopes, expires, as_json, acts_as=acts_as or (), sagas=sagas, queues=queues)


@token.command()
def revoke(name: TokenName, db: Db = None, as_json: Json = False) -> None:
    """Refuse a token from now on, and end its console sessions."""
    from orchestrator.cli.actions import access

    access.revoke(db, name, as_json)
