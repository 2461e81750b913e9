"""The commands about facts, markers, triggers and views."""

from typing import Annotated, Literal

import typer
from typer import Argument, Option

from orchestrator.cli.commands.parameters import NEGATIVES, By, Db, Json, Limit, Prefix, Timeout

cli = typer.Typer()
fact = typer.Typer(help="Read or write a fact.")
marker = typer.Typer(help="Claim or release a marker.")
view = typer.Typer(help="Wait for a view, rebuild it or remove it.")

Key = Annotated[str, Argument(metavar="KEY")]
Agent = Annotated[str, Argument(metavar="AGENT", help="The claimant's name.")]
ViewName = Annotated[str, Argument(metavar="NAME", help="The view's name.")]


def _declare_listing(what: Literal["facts", "markers"], help: str) -> None:
    @cli.command(what, help=help)
    def listing(
        prefix: Prefix = "",
        count: Annotated[bool, Option("--count", help="Only say how many there are.")] = False,
        after: Annotated[str | None, Option(metavar="KEY", help="The last key of the page before.")] = None,
        limit: Limit = 100,
        db: Db = None,
        as_json: Json = False,
    ) -> None:
        from orchestrator.cli.actions import sharing

        sharing.listing(db, what, prefix, count, after, limit, as_json)


_declare_listing("facts", "List facts, by key.")
_declare_listing("markers", "List the markers that are claimed, with the winner of each.")


@fact.command()
def get(
    key: Key,
    after_version: Annotated[
        int | None, Option(metavar="N", help="Wait until it is past this version.")
    ] = None,
    timeout: Timeout = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show a fact and its version, which is 0 if it was never written."""
    from orchestrator.cli.actions import sharing

    sharing.get(db, key, after_version, timeout, as_json)


@fact.command(context_settings=NEGATIVES)
def put(
    words: Annotated[
        list[str], Argument(metavar="KEY JSON|@FILE [KEY JSON|@FILE]...", help="All are written, or none.")
    ],
    expected_version: Annotated[
        int | None, Option(metavar="N", help="The version that you read of the first key: 0 if it is new.")
    ] = None,
    expect: Annotated[
        list[str] | None, Option(metavar="KEY=N", help="The same for another key. May be repeated.")
    ] = None,
    app: Annotated[str | None, Option("--app", metavar="APP", help="Check values against its types.")] = None,
    by: By = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Write facts, unless they have changed since you read them."""
    from orchestrator.cli.actions import sharing

    sharing.put(db, app, words, expected_version, expect, by, as_json)


@fact.command()
def history(key: Key, db: Db = None, as_json: Json = False) -> None:
    """Show every version of a fact, with who wrote it."""
    from orchestrator.cli.actions import sharing

    sharing.history(db, key, as_json)


@marker.command()
def claim(
    key: Key,
    agent: Agent,
    ttl: Annotated[str, Option(metavar="D", help="How long the claim stands.")] = "30s",
    db: Db = None,
    as_json: Json = False,
) -> int:
    """Join the line for a marker, or renew. Exits with 3 if another agent is the winner."""
    from orchestrator.cli.actions import sharing

    return sharing.claim(db, key, agent, ttl, as_json)


@marker.command()
def release(key: Key, agent: Agent, db: Db = None, as_json: Json = False) -> None:
    """Leave the line for a marker."""
    from orchestrator.cli.actions import sharing

    sharing.release(db, key, agent, as_json)


@cli.command()
def triggers(db: Db = None, as_json: Json = False) -> None:
    """Show which facts start which sagas."""
    from orchestrator.cli.actions import sharing

    sharing.triggers(db, None, as_json)


@cli.command()
def untrigger(saga: Annotated[str, Argument(metavar="SAGA")], db: Db = None, as_json: Json = False) -> None:
    """Remove a saga's trigger. The runs that it has started go on."""
    from orchestrator.cli.actions import sharing

    sharing.triggers(db, saga, as_json)


@cli.command()
def views(db: Db = None, as_json: Json = False) -> None:
    """Show each view's position and lag, and why one has stopped."""
    from orchestrator.cli.actions import sharing

    sharing.views(db, as_json)


@view.command()
def wait(
    name: ViewName,
    position: Annotated[int | None, Option(metavar="N", help="Default: the log's last.")] = None,
    timeout: Timeout = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Wait until a view has read the log up to a position."""
    from orchestrator.cli.actions import sharing

    sharing.wait_for_view(db, name, position, timeout, as_json)


@view.command()
def rebuild(name: ViewName, db: Db = None, as_json: Json = False) -> None:
    """Have workers empty a view, and read the log again from its start."""
    from orchestrator.cli.actions import sharing

    sharing.rebuild_view(db, name, as_json)


@view.command()
def remove(
    name: ViewName,
    force: Annotated[bool, Option("--force", help="Even if it has no reset.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Forget the checkpoint of a view that no application has any more."""
    from orchestrator.cli.actions import sharing

    sharing.remove_view(db, name, force, as_json)


for name, group in {"fact": fact, "marker": marker, "view": view}.items():
    cli.add_typer(group, name=name)
