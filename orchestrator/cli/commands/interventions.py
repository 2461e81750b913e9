"""The commands by which a person steps in."""

from typing import Annotated, get_args

import typer
from typer import Argument, Option

from orchestrator.cli.commands.parameters import (
    After,
    By,
    Db,
    ExpectedVersion,
    Json,
    Labels,
    Limit,
    OfSaga,
    OfStatus,
    Policies,
    RunId,
    Since,
)
from orchestrator.limits import check_choice

cli = typer.Typer()

DryRun = Annotated[bool, Option("--dry-run", help="Show what would be done, and change nothing.")]
All = Annotated[bool, Option("--all", help="All that match the filters, in place of ids.")]
OfStep = Annotated[str | None, Option("--step", help="Only those of this step.")]
OfError = Annotated[str | None, Option("--error-type", metavar="TYPE", help="Such as ConnectionError.")]


@cli.command()
def signal(
    run: RunId,
    name: Annotated[str, Argument(metavar="NAME", help="The signal's name.")],
    payload: Annotated[str | None, Option(metavar="JSON|@FILE", help="What wait_for gives.")] = None,
    id: Annotated[str | None, Option("--id", metavar="ID", help="Makes the command safe to repeat.")] = None,
    by: By = None,
    expected_version: ExpectedVersion = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Send a run a signal. It is kept until a step waits for it."""
    from orchestrator.cli.actions import operating

    operating.signal(db, run, name, payload, id, by, expected_version, as_json)


@cli.command()
def cancel(
    run: RunId,
    reason: Annotated[str, Option(help="Kept in the log.")] = "",
    expected_version: ExpectedVersion = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Stop a run and its children. Workers then undo them."""
    from orchestrator.cli.actions import operating

    operating.cancel(db, run, reason, expected_version, as_json)


@cli.command()
def escalations(
    which: Annotated[
        str | None, Argument(metavar="[ID]", help="An escalation's id or a run's: show the whole report.")
    ] = None,
    saga: OfSaga = None,
    step: OfStep = None,
    labels: Labels = None,
    error_type: OfError = None,
    after: After = None,
    limit: Limit = 100,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """List the work that waits for a person, oldest first."""
    from orchestrator.cli.actions import inbox

    inbox.list_open(db, which, inbox.Filters(saga, step, labels, error_type), after, limit, as_json)


@cli.command()
def resolve(
    words: Annotated[
        list[str],
        Argument(
            metavar="[ID]... ACTION",
            help="Ids of escalations or of runs, then retry, complete, skip, compensate or abandon.",
        ),
    ],
    reason: Annotated[str, Option(help="Kept in the log.")],
    by: By = None,
    result: Annotated[
        str | None,
        Option(metavar="JSON|@FILE", help="With complete: the step's result, or the decision's choice."),
    ] = None,
    app: Annotated[
        str | None, Option("--app", metavar="APP", help="Check the result against its type.")
    ] = None,
    everything: All = False,
    saga: OfSaga = None,
    step: OfStep = None,
    labels: Labels = None,
    error_type: OfError = None,
    rate: Annotated[str | None, Option(metavar="N/s", help="Such as 100/s or 20/m.")] = None,
    dry_run: DryRun = False,
    expected_version: ExpectedVersion = None,
    db: Db = None,
    as_json: Json = False,
) -> int:
    """Answer one escalation, or many."""
    from orchestrator.cli.actions import inbox
    from orchestrator.cli.inputs import flags
    from orchestrator.events.types import Action

    check_choice(words[-1], "The last argument, the action,", get_args(Action))
    chosen = flags.Choice(words[:-1], everything, inbox.Filters(saga, step, labels, error_type))
    answer = inbox.ResolveFlags(words[-1], by, reason, result, expected_version, rate, dry_run)
    return inbox.resolve(db, app, chosen, answer, as_json)


@cli.command()
def rerun(
    runs: Annotated[list[str] | None, Argument(metavar="[RUN]...", help="The runs' ids.")] = None,
    app: Annotated[
        str | None,
        Option("--app", metavar="APP", help="Use its sagas' highest versions. Default: the same plans."),
    ] = None,
    id: Annotated[
        str | None, Option("--id", metavar="ID", help="Makes the rerun of one safe to repeat.")
    ] = None,
    everything: All = False,
    status: OfStatus = None,
    saga: OfSaga = None,
    labels: Labels = None,
    since: Since = None,
    policies: Policies = None,
    dry_run: DryRun = False,
    expected_version: ExpectedVersion = None,
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Start new runs with the inputs of earlier ones. Of many, each is rerun only once."""
    from orchestrator.cli.actions import operating
    from orchestrator.cli.inputs import flags

    chosen = flags.Choice(runs or [], everything, flags.Selection(status, saga, labels, since))
    operating.rerun(db, app, policies, chosen, id, expected_version, dry_run, as_json)


@cli.command()
def unschedule(
    name: Annotated[str, Argument(metavar="NAME", help="The schedule's name.")],
    db: Db = None,
    as_json: Json = False,
) -> None:
    """Remove a schedule. The runs that it has started go on."""
    from orchestrator.cli.actions import operating

    operating.unschedule(db, name, as_json)
