"""The commands about queues and workers."""

from typing import Annotated

import typer
from typer import Argument, Option

from orchestrator.cli.commands.parameters import Db, ExpectedVersion, Json

cli = typer.Typer()

QueueName = Annotated[str, Argument(metavar="QUEUE", help="The queue's name.")]


@cli.command()
def queues(
    watch: Annotated[bool, Option("--watch", help="Show depth as live progress bars, until Ctrl-C.")] = False,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show each queue's depth, oldest wait, rate and time left."""
    from orchestrator.cli.actions import swarm

    (swarm.watch if watch else swarm.queues)(db, as_json)


@cli.command()
def workers(db: Db = None, as_json: Json = False) -> None:
    """Show each worker's state, tags, backlog and steals."""
    from orchestrator.cli.actions import swarm

    swarm.workers(db, as_json)


@cli.command()
def pause(
    queue: QueueName, expected_version: ExpectedVersion = None, db: Db = None, as_json: Json = False
) -> None:
    """Stop all claims from a queue. Running tasks finish."""
    from orchestrator.cli.actions import swarm

    swarm.set_paused(db, queue, True, expected_version, as_json)


@cli.command()
def resume(
    queue: QueueName, expected_version: ExpectedVersion = None, db: Db = None, as_json: Json = False
) -> None:
    """Let workers claim from a paused queue again."""
    from orchestrator.cli.actions import swarm

    swarm.set_paused(db, queue, False, expected_version, as_json)


@cli.command()
def tune(
    last: Annotated[int, Option(metavar="N", help="How many of the latest events to read.")] = 200_000,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Advise on leases, task size and stealing, from the log."""
    from orchestrator.cli.actions import swarm

    swarm.tune(db, last, as_json)
