"""The commands about the past and its record."""

from typing import Annotated

import typer
from typer import Argument, Option

from orchestrator.cli.commands.parameters import AnyRunId, Archive, Artifacts, Db, Json, Labels, RunId, Since

cli = typer.Typer()

NoFiles = Annotated[bool, Option("--no-files", help="Leave out the archive and the artifacts.")]


@cli.command()
def events(
    run: AnyRunId = None,
    after: Annotated[int, Option(metavar="POSITION", help="Begin after this position.")] = 0,
    follow: Annotated[bool, Option("--follow", help="Wait for more, until Ctrl-C.")] = False,
    types: Annotated[
        list[str] | None, Option("--type", metavar="T", help="Such as TaskFailed. Repeatable.")
    ] = None,
    worker: Annotated[
        str | None, Option(metavar="NAME", help="Those that it wrote, or that name it.")
    ] = None,
    step: Annotated[str | None, Option(metavar="NAME", help="Those of this step.")] = None,
    since: Since = None,
    until: Since = None,
    labels: Labels = None,
    archived: Annotated[
        bool, Option("--archived", help="Compacted ones too, which a RUN always has.")
    ] = False,
    archive: Archive = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Print the log, or one run's part of it."""
    from orchestrator.cli.actions import listening

    wanted = listening.Wanted(types, worker, step, since, until, labels)
    listening.events(db, archive, run, wanted, after, archived=archived, follow=follow, as_json=as_json)


@cli.command()
def replay(
    run: RunId,
    at: Annotated[str | None, Option(metavar="VERSION|TIME", help="Default: the latest event.")] = None,
    start: Annotated[
        str | None, Option("--from", metavar="VERSION|TIME", help="Show what differs from this point.")
    ] = None,
    step: Annotated[bool, Option("--step", help="Show each event with what it changed.")] = False,
    archive: Archive = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Show a run as it was, from its events alone."""
    from orchestrator.cli.actions import investigating

    (investigating.step_through if step else investigating.replay)(db, archive, run, start, at, as_json)


@cli.command()
def explain(
    run: RunId,
    mermaid: Annotated[bool, Option("--mermaid", help="Print only its graph, as Mermaid.")] = False,
    archive: Archive = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Say why a run stands as it does, what it waits for, and where its time went."""
    from orchestrator.cli.actions import investigating

    investigating.explain(db, archive, run, mermaid, as_json)


@cli.command()
def brief(
    run: RunId, max_chars: Annotated[int, Option(metavar="N")] = 2000, db: Db = None, as_json: Json = False
) -> None:
    """Sum a run up in so many characters, for a model's context."""
    from orchestrator.cli.actions import investigating

    investigating.brief(db, run, max_chars, as_json)


@cli.command()
def artifact(
    name: Annotated[str, Argument(metavar="HASH", help="From a result's reference.")],
    artifacts: Artifacts = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Print a large result, as JSON."""
    from orchestrator.cli.actions import investigating

    investigating.artifact(db, artifacts, name)


@cli.command()
def verify(
    digest: Annotated[
        str | None, Option(metavar="D", help="Check one that an earlier verify printed.")
    ] = None,
    no_files: NoFiles = False,
    archive: Archive = None,
    artifacts: Artifacts = None,
    db: Db = None,
    as_json: Json = False,
) -> int:
    """Check every hash chain, projection and file, and print a digest to keep."""
    from orchestrator.cli.actions import keeping

    return keeping.verify(keeping.Where(db, archive, artifacts), digest, not no_files, as_json)


@cli.command()
def rebuild(db: Db = None, as_json: Json = False) -> int:
    """Make the projections again from the log. Workers may go on meanwhile."""
    from orchestrator.cli.actions import keeping

    return keeping.rebuild(keeping.Where(db), as_json)


@cli.command()
def compact(
    older_than: Annotated[str, Option(metavar="D", help="Runs that ended at least this long ago.")] = "7d",
    failures_older_than: Annotated[
        str | None, Option(metavar="D", help="The same for those that did not complete.")
    ] = None,
    every: Annotated[
        str | None, Option(metavar="D", help="Do it again after each such pause, until Ctrl-C.")
    ] = None,
    archive: Archive = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Move the events of old runs to the archive, and leave a snapshot of each."""
    from orchestrator.cli.actions import keeping

    keeping.compact(keeping.Where(db, archive), older_than, failures_older_than, every, as_json)


@cli.command()
def export(
    file: Annotated[str, Argument(metavar="FILE", help="Gzipped if it ends in .gz. - is standard output.")],
    run: Annotated[
        str | None, Option("--run", metavar="RUN", help="Only this run and its relatives.")
    ] = None,
    no_files: NoFiles = False,
    archive: Archive = None,
    artifacts: Artifacts = None,
    db: Db = None,
    as_json: Json = False,
) -> int:
    """Write the log, its archive and its artifacts as JSON Lines."""
    from orchestrator.cli.actions import keeping

    return keeping.export(keeping.Where(db, archive, artifacts), file, run, not no_files, as_json)


@cli.command("import")
def import_(
    file: Annotated[str, Argument(metavar="FILE", help="An export. - is standard input.")],
    archive: Archive = None,
    artifacts: Artifacts = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Take in an export, whole or not at all."""
    from orchestrator.cli.actions import keeping

    keeping.import_(keeping.Where(db, archive, artifacts), file, as_json)
