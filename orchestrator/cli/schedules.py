"""This module holds the commands that list and remove cron schedules: `schedules` and `unschedule`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from rich.console import RenderableType
from typer import Argument

from orchestrator.cli import flags
from orchestrator.cli.app_loader import open_database
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.cli.formatting import table_or, timestamp
from orchestrator.cli.terminal import show

if TYPE_CHECKING:
    from orchestrator import ScheduleStatus

commands = CommandSet(Panel.WORK)


@commands.add("orchestrator schedules")
def schedules(db: flags.Db = None, as_json: flags.Json = False) -> None:
    """List the cron schedules, and when each next starts a run."""
    with open_database(db) as app:
        show(app.schedules(), _render_schedules, as_json)


@commands.add("orchestrator unschedule nightly-report")
def unschedule(
    name: Annotated[str, Argument(metavar="NAME", help="The schedule's name.")],
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Remove a schedule.

    The runs that the schedule has already started continue.
    """
    with open_database(db) as app:
        app.unschedule(name)
        show(app.schedules(), _render_schedules, as_json)


def _render_schedules(statuses: Sequence[ScheduleStatus]) -> RenderableType:
    rows = [
        (each.name, each.saga, each.cron, each.timezone, timestamp(each.next_at), each.last_run)
        for each in statuses
    ]
    return table_or("No schedules.", ("schedule", "saga", "cron", "zone", "next", "last run"), rows)
