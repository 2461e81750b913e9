"""This module holds the commands about views, the users' own tables that are computed from the event log."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from rich.console import RenderableType
from typer import Argument, Option

from orchestrator.cli import flags
from orchestrator.cli.app_loader import open_database
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.cli.formatting import coloured, table_or
from orchestrator.cli.terminal import show
from orchestrator.durations import in_words

if TYPE_CHECKING:
    from orchestrator import ViewStatus

ViewName = Annotated[str, Argument(metavar="NAME", help="The view's name.")]

commands = CommandSet(Panel.COORDINATION)
view_commands = commands.add_group(
    "view", "Wait for one view, rebuild it or remove it.", "orchestrator view rebuild sales"
)


@commands.add("orchestrator views")
def views(db: flags.Db = None, as_json: flags.Json = False) -> None:
    """List views, which are your tables computed from the event log.

    The list shows how far behind the log each view is, and the error of any view that has stopped.
    """
    with open_database(db) as app:
        show(app.views(), _render_views, as_json)


@view_commands.add("orchestrator view wait sales --timeout 30s")
def wait(
    name: ViewName,
    position: Annotated[
        int | None, Option(metavar="N", help="The position to wait for. Default: the end of the log.")
    ] = None,
    timeout: flags.Timeout = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Wait until a view (your own tables) has caught up to a log position."""
    with open_database(db) as app:
        show(app.view(name).wait(position, flags.duration(timeout, "--timeout")), _render_view, as_json)


@view_commands.add("orchestrator view rebuild sales")
def rebuild(name: ViewName, db: flags.Db = None, as_json: flags.Json = False) -> None:
    """Have workers empty a view (your own tables) and refill it from the log."""
    with open_database(db) as app:
        app.view(name).rebuild()
        show(app.view(name).status(), _render_view, as_json)


@view_commands.add("orchestrator view remove sales")
def remove(
    name: ViewName,
    force: Annotated[
        bool,
        Option(
            "--force",
            help="Remove the view even if it has no reset handler. It would then count every event "
            "twice if it ever ran again.",
        ),
    ] = False,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Forget a view (your own tables) that no application declares any more.

    This deletes the view's cursor, which is its position in the event log. Your tables are left alone.
    """
    with open_database(db) as app:
        app.view(name).remove(force=force)
        show(app.views(), _render_views, as_json)


def _render_view(status: ViewStatus) -> RenderableType:
    return _render_views([status])


def _render_views(statuses: Sequence[ViewStatus]) -> RenderableType:
    rows = [
        (
            each.name,
            coloured(each.state),
            f"{each.position:,}",
            f"{each.lag:,} ({in_words(each.lag_seconds)})" if each.lag else "0",
            each.error or each.owner,
        )
        for each in statuses
    ]
    return table_or("No views.", ("view", "state", "position", "lag", "owner or error"), rows)
