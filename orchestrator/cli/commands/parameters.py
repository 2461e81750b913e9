"""The arguments and flags that several commands have."""

from typing import Annotated, Literal

from typer import Argument, Option

App = Annotated[str, Argument(metavar="APP", help="A Python file, a module, or module:attribute.")]
SagaName = Annotated[str, Argument(metavar="SAGA", help="The saga's name.")]
RunId = Annotated[str, Argument(metavar="RUN", help="The run's id.")]
AnyRunId = Annotated[str | None, Argument(metavar="[RUN]", help="The run's id.")]
Db = Annotated[
    str | None,
    Option(
        metavar="URL", help="A URL or a SQLite file. Default: the app's, ORCHESTRATOR_DB, orchestrator.db."
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Input = Annotated[str | None, Option(metavar="JSON|@FILE", help="The run's input.")]
Id = Annotated[
    str | None,
    Option(
        "--id",
        metavar="ID",
        help="Makes the command safe to repeat. With --each: a prefix, or 'order-{field}'.",
    ),
]
Each = Annotated[str | None, Option(metavar="FILE", help="One run for each row of CSV, JSON or JSON Lines.")]
Labels = Annotated[list[str] | None, Option("--label", metavar="NAME=VALUE", help="May be repeated.")]
Dates = Annotated[Literal["dmy", "mdy"] | None, Option(help="How to read a CSV date such as 01/02/2026.")]
Decimal = Annotated[Literal["point", "comma"] | None, Option(help="The decimal mark in CSV numbers.")]
Policies = Annotated[
    str | None,
    Option(metavar="FILE", help="YAML or TOML that sets retries, timeouts and breakers."),
]
ExpectedVersion = Annotated[int | None, Option(metavar="N", help="Refuse if its version has moved on.")]
OfSaga = Annotated[str | None, Option("--saga", help="Only those of this saga.")]
OfStatus = Annotated[list[str] | None, Option("--status", help="Such as escalated. May be repeated.")]
Since = Annotated[str | None, Option(metavar="AGE|TIME", help="Such as 2h, or a time with its zone.")]
After = Annotated[str | None, Option(metavar="ID", help="The last id of the page before.")]
Limit = Annotated[int, Option(metavar="N")]
By = Annotated[str | None, Option(metavar="NAME", help="Kept in the log. Default: your user name.")]
Prefix = Annotated[str, Argument(metavar="[PREFIX]", help="Only those that begin so.", show_default=False)]
Timeout = Annotated[str | None, Option(metavar="D", help="Give up waiting after this long, and exit with 1.")]

# So that an argument may be a negative number. See `flags.refuse_unknown`.
NEGATIVES = {"ignore_unknown_options": True}
Archive = Annotated[
    str | None, Option(metavar="DIR", help="A folder or URL. Default: where the database last had it.")
]
Artifacts = Archive
