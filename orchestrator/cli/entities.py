"""This module holds the commands about entities, which are states with a key and handlers."""

from __future__ import annotations

import json
import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated

from rich.console import Group, RenderableType
from rich.text import Text
from typer import Argument, Option

from orchestrator.cli import flags, terminal
from orchestrator.cli.app_loader import load_app, open_database
from orchestrator.cli.command_registration import CommandSet, Panel
from orchestrator.cli.formatting import coloured, field_list, short_json, table, table_or, timestamp
from orchestrator.cli.history import print_event
from orchestrator.cli.terminal import show, text
from orchestrator.errors import InvalidInput
from orchestrator.limits import MAX_COUNT, MAX_PAGE, check_int

if TYPE_CHECKING:
    from orchestrator import EntityStatus, Orchestrator, Run
    from orchestrator.app.entity_operations import EntityDetails

EntityName = Annotated[str, Argument(metavar="ENTITY", help="The kind of entity, such as cart.")]
EntityKey = Annotated[str, Argument(metavar="KEY", help="The entity's key.")]
Handler = Annotated[str, Argument(metavar="HANDLER", help="The name of the handler to call.")]
Input = Annotated[
    str | None,
    Option(metavar="JSON|@FILE", help="The handler's input, as JSON or as @ and a JSON file's name."),
]
CallId = Annotated[
    str | None,
    Option("--id", metavar="ID", help="The id of the call's run, which makes the command safe to repeat."),
]

commands = CommandSet(Panel.COORDINATION)
entity_commands = commands.add_group(
    "entity", "Read one entity, or call one of its handlers.", "orchestrator entity get cart ana"
)


@commands.add("orchestrator entities", "orchestrator entities cart eu/")
def entities(
    entity: Annotated[
        str | None, Argument(metavar="[ENTITY]", help="The kind of entity. Default: all kinds.")
    ] = None,
    prefix: Annotated[
        str, Argument(metavar="[PREFIX]", help="Only those whose key starts with this.", show_default=False)
    ] = "",
    after: Annotated[
        str | None, Option(metavar="ENTITY:KEY", help="Continue after this entity, to get the next page.")
    ] = None,
    limit: flags.Limit = 100,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """List entities, which are states with a key and handlers.

    An entity is listed once it has accepted a call.
    """
    from orchestrator.app import entity_operations

    last = entity_operations.parse_id(after, "--after")
    with open_database(db) as app:
        if entity is not None:
            entity_operations.require_kind(app, entity)
        page = app.entities(entity, prefix=prefix, after=last, limit=limit)
    show(page, _render_entities, as_json)
    terminal.hint_next_page(page, limit, as_json, entity_operations.id_of)


@entity_commands.add("orchestrator entity get cart ana")
def get(
    entity: EntityName,
    key: EntityKey,
    limit: Annotated[
        int, Option(metavar="N", help="List at most this many queued calls, and as many earlier ones.")
    ] = 10,
    target: Annotated[
        str | None,
        Option("--app", metavar="APP", help="Show this application's first state if no call has changed it."),
    ] = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Show an entity's state, its queue of calls and its latest calls.

    This never waits for a handler. The state is the one that the last completed call left.
    """
    from orchestrator.app import entity_operations

    check_int(limit, "--limit", 0, MAX_PAGE)
    with load_app(target, db, must_exist=True) as app:
        if target is not None:
            entity_operations.require_known(app, entity)
        show(entity_operations.details(app, entity, key, limit), _render_entity, as_json)


@entity_commands.add("""orchestrator entity call shop.py cart ana add --input '"book"' --execute""")
def call(
    target: flags.App,
    entity: EntityName,
    key: EntityKey,
    handler: Handler,
    input: Input = None,
    id: CallId = None,
    timeout: flags.Timeout = None,
    execute: Annotated[
        bool,
        Option("--execute", help="Execute the call, and those before it, in this process. Needs no worker."),
    ] = False,
    policies: flags.Policies = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Call an entity's handler, wait for it, and print its result as JSON.

    If the handler fails, the command says why and exits with 1. After a timeout, the call stays queued.
    """
    from orchestrator.app import internal_api

    timeout_s = flags.duration(timeout, "--timeout")
    if execute and timeout_s is not None:
        raise InvalidInput("--timeout limits the wait for a worker, so it does not go with --execute.")
    # Whatever the user's code prints goes to standard error, so that a script can read the result.
    with redirect_stdout(sys.stderr), load_app(target, db, policies) as app:
        value = flags.json_value(input, internal_api.max_value_bytes(app))
        run = app.entity(entity, key).send(handler, value, id=id)
        if execute:
            _execute(app, entity, key, run)
        elif all(each.state in ("dead", "stopped") for each in app.workers()) and not run.status().ended_at:
            terminal.print_note(f"Run {run.id} waits for a worker, and none is running. See --execute.")
        result = internal_api.result_as_json(run, None, 0 if execute else timeout_s)
    terminal.print_json(result, one_line=True)


@entity_commands.add("orchestrator entity send shop.py cart ana clear --delay 2h")
def send(
    target: flags.App,
    entity: EntityName,
    key: EntityKey,
    handler: Handler,
    input: Input = None,
    id: CallId = None,
    delay: Annotated[
        str | None, Option(metavar="DURATION", help="Join the entity's queue only after this long.")
    ] = None,
    policies: flags.Policies = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Queue a call of an entity's handler, and print the id of its run."""
    from orchestrator.app import internal_api

    delay_s = flags.duration(delay, "--delay")
    with redirect_stdout(sys.stderr), load_app(target, db, policies) as app:
        value = flags.json_value(input, internal_api.max_value_bytes(app))
        status = app.entity(entity, key).send(handler, value, id=id, delay=delay_s).status()
    if as_json:
        terminal.print_json(status)
    else:
        terminal.print_ids([status.id])


@entity_commands.add("orchestrator entity events cart ana")
def events(
    entity: EntityName,
    key: EntityKey,
    after: Annotated[int, Option(metavar="VERSION", help="Start after this version of the entity.")] = 0,
    archive: flags.Archive = None,
    db: flags.Db = None,
    as_json: flags.Json = False,
) -> None:
    """Print an entity's events: each call, its end, and the state that it left."""
    from orchestrator.app import entity_operations

    check_int(after, "--after", 0, MAX_COUNT)
    console = terminal.console()
    with open_database(db, archive) as app:
        for event in entity_operations.events(app, entity, key, after):
            print_event(console, event, as_json)


def _execute(app: Orchestrator, entity: str, key: str, call: Run) -> None:
    """Executes an entity's calls in this process, until `call` has ended or one of them cannot go on."""
    from orchestrator.app import entity_operations, internal_api, worker_processes

    terminal.show_logs(logging.ERROR)
    for current in entity_operations.turns_until(app, entity, key, call):
        worker_processes.work_with_progress(app, lambda: False, current)
        for following in internal_api.runs_after(app, current):
            worker_processes.work_with_progress(app, lambda: False, following)


def _render_entities(page: Sequence[EntityStatus]) -> RenderableType:
    rows = [
        (
            each.entity,
            each.key,
            text("(first)", "dim") if each.state is None else short_json(each.state),
            each.current,
            each.waiting or "",
            each.updated_at and timestamp(each.updated_at),
        )
        for each in page
    ]
    return table_or("No entities.", ("entity", "key", "state", "current call", "waiting", "updated"), rows)


def _render_entity(entity: EntityDetails) -> RenderableType:
    state = json.dumps(entity.state, ensure_ascii=False)
    fields = [
        ("entity", entity.entity),
        ("key", entity.key),
        ("version", str(entity.version) if entity.version else "0, since it has accepted no call"),
        ("state", "the first state, since no call has changed it" if entity.state is None else state),
        ("updated", entity.updated_at and timestamp(entity.updated_at)),
        ("current call", entity.current),
        ("waiting calls", entity.waiting),
    ]
    rows = [
        (
            each.id,
            each.handler,
            coloured("queued" if each.ended_at is None and each.id != entity.current else each.status),
            timestamp(each.accepted_at),
            each.error,
        )
        for each in (*reversed(entity.recent), *entity.queue)
    ]
    calls: list[RenderableType] = (
        [Text(), table(("run", "handler", "status", "accepted", "error"), rows)] if rows else []
    )
    return Group(field_list(fields), *calls)
