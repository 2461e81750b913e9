"""This module holds the commands about facts, which are shared values that have a key and a version.

It also holds the commands about triggers, which start a run when a fact is written.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from rich.console import RenderableType
from typer import Argument, Option

from orchestrator.cli import flags, terminal
from orchestrator.cli.app_loader import load_app, open_database
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.cli.formatting import field_list, short_json, table_or, timestamp
from orchestrator.cli.terminal import show, text
from orchestrator.errors import InvalidInput

if TYPE_CHECKING:
    from orchestrator import Fact, TriggerStatus

FactKey = Annotated[str, Argument(metavar="KEY", help="The fact's key.")]

commands = CommandSet(Panel.COORDINATION)
fact_commands = commands.add_group("fact", "Read or write one fact.", "orchestrator fact get stock/book")


@commands.add("orchestrator facts stock/")
def facts(
    prefix: flags.Prefix = "",
    count: flags.Count = False,
    after: flags.AfterKey = None,
    limit: flags.Limit = 100,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """List facts, which are shared values with a key and a version."""
    with open_database(db) as app:
        if count:
            show(app.facts.count(prefix), text, as_json)
            return
        page = app.facts.list(prefix, after=after, limit=limit)
    show(page, _render_facts, as_json)
    terminal.hint_next_page(page, limit, as_json, lambda each: each.key)


@fact_commands.add(
    "orchestrator fact get stock/book", "orchestrator fact get stock/book --after-version 1 --timeout 30s"
)
def get(
    key: FactKey,
    after_version: Annotated[
        int | None, Option(metavar="N", help="First wait until the fact's version is higher than N.")
    ] = None,
    timeout: flags.Timeout = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Show a fact (a shared value) and its version.

    A fact that was never written has version 0.
    """
    if timeout is not None and after_version is None:
        raise InvalidInput("--timeout goes with --after-version, which says what to wait for.")
    with open_database(db) as app:
        if after_version is None:
            fact = app.facts.get(key)
        else:
            fact = app.facts.wait(key, after_version, flags.duration(timeout, "--timeout"))
    show(fact, _render_fact, as_json)


@fact_commands.add("orchestrator fact put stock/book 12 --expected-version 0", takes_negatives=True)
def put(
    arguments: Annotated[
        list[str],
        Argument(metavar="KEY JSON|@FILE [KEY JSON|@FILE]...", help="Each key, followed by its new value."),
    ],
    expected_version: Annotated[
        int | None,
        Option(metavar="N", help="The version of the first key that you last read, or 0 for a new fact."),
    ] = None,
    expect: Annotated[
        list[str] | None,
        Option(metavar="KEY=N", help="The version of another key that you last read. Repeatable."),
    ] = None,
    target: Annotated[
        str | None,
        Option("--app", metavar="APP", help="Check the values against the fact types of this application."),
    ] = None,
    by: flags.Actor = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Write facts (shared values), unless they changed since you read them.

    Either all the facts are written, or none is.
    """
    from orchestrator.app import internal_api

    flags.reject_unknown(*arguments)
    keys, texts = arguments[::2], arguments[1::2]
    if len(keys) != len(texts):
        raise InvalidInput(f"Fact {keys[-1]!r} has no value. Give each key, and then its JSON.")
    if len(set(keys)) < len(keys):
        raise InvalidInput("A key is given twice. Give each one value.")
    versions = _expected_versions(keys, expected_version, expect or [])
    with load_app(target, db, must_exist=True) as app:
        values = {
            key: flags.json_value(each, internal_api.max_value_bytes(app), f"The value of {key!r}")
            for key, each in zip(keys, texts, strict=True)
        }
        written = internal_api.facts_as_json(app, app.facts.put_many(values, expect=versions, by=by).values())
    show(written[0] if len(written) == 1 else written, lambda _: _render_facts(written), as_json)


@fact_commands.add("orchestrator fact history stock/book")
def history(key: FactKey, db: flags.Db = None, as_json: flags.Json = False) -> None:
    """Show every version of a fact (a shared value), and who wrote it."""
    with open_database(db) as app:
        show(app.facts.history(key), _render_facts, as_json)


@commands.add("orchestrator triggers")
def triggers(db: flags.Db = None, as_json: flags.Json = False) -> None:
    """List triggers, which start a run when a shared value is written."""
    with open_database(db) as app:
        show(app.triggers(), _render_triggers, as_json)


@commands.add("orchestrator untrigger restock")
def untrigger(
    saga: Annotated[str, Argument(metavar="SAGA", help="The name of the saga that the trigger starts.")],
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Stop starting a saga when a shared value is written.

    This removes the saga's trigger. The runs that the trigger has already started continue.
    """
    with open_database(db) as app:
        app.remove_trigger(saga)
        show(app.triggers(), _render_triggers, as_json)


def _expected_versions(keys: list[str], first_version: int | None, others: list[str]) -> dict[str, Any]:
    """Returns the version that each fact (a shared value) must still have for a write to succeed.

    It combines the flags `--expected-version` and `--expect`, and raises if a key to write has no version.
    """
    first = [] if first_version is None else [f"{keys[0]}={first_version}"]
    versions = flags.named_values([*first, *others], "--expect", last=True)
    for key in keys:
        if key not in versions:
            flag = "--expected-version N" if key == keys[0] else f"--expect {key}=N"
            raise InvalidInput(
                f"Give the version of {key!r} that you read, as {flag}. That of a new fact is 0."
            )
    return versions


def _render_fact(fact: Fact) -> RenderableType:
    return field_list(
        [
            ("key", fact.key),
            ("version", str(fact.version) if fact.version else "0, since it was never written"),
            ("value", fact.version and json.dumps(fact.value, ensure_ascii=False)),
            ("written", fact.at and f"{timestamp(fact.at)} by {_writer(fact)}"),
        ]
    )


def _render_facts(page: Sequence[Fact]) -> RenderableType:
    rows = [
        (each.key, each.version, short_json(each.value), each.at and timestamp(each.at), _writer(each))
        for each in page
    ]
    return table_or("No facts.", ("key", "version", "value", "written", "by"), rows)


def _writer(fact: Fact) -> str:
    return f"{fact.by}" + (f" in run {fact.run_id}" if fact.run_id else "")


def _render_triggers(statuses: Sequence[TriggerStatus]) -> RenderableType:
    rows = [(each.saga, each.saga_version, ", ".join(each.on), each.max_depth) for each in statuses]
    return table_or("No triggers.", ("saga", "version", "on", "max depth"), rows)
