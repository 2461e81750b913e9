"""The work of the commands about facts, markers, triggers and views."""

from collections.abc import Callable
from typing import Any, Literal

from rich.console import RenderableType

from orchestrator import durations
from orchestrator.app import operations
from orchestrator.cli import terminal
from orchestrator.cli.display import coordination_views as look
from orchestrator.cli.inputs import flags
from orchestrator.cli.inputs.run_inputs import single
from orchestrator.cli.load_app import load_app
from orchestrator.cli.terminal import show, text
from orchestrator.errors import InvalidInput


def listing(
    db: str | None,
    what: Literal["facts", "markers"],
    prefix: str,
    count: bool,
    after: str | None,
    limit: int,
    as_json: bool,
) -> None:
    with operations.existing(db) as app:
        source = app.facts if what == "facts" else app.markers
        if count:
            show(source.count(prefix), text, as_json)
            return
        page = source.list(prefix, after=after, limit=limit)
    table: Callable[[Any], RenderableType] = look.facts if what == "facts" else look.markers
    show(page, table, as_json)
    terminal.offer_more(page, limit, as_json, "key")


def get(db: str | None, key: str, after_version: int | None, timeout: str | None, as_json: bool) -> None:
    if timeout is not None and after_version is None:
        raise InvalidInput("--timeout goes with --after-version, which says what to wait for.")
    with operations.existing(db) as app:
        facts = app.facts
        found = (
            facts.get(key)
            if after_version is None
            else facts.wait(key, after_version, flags.timeout(timeout))
        )
    show(found, look.fact, as_json)


def put(
    db: str | None,
    target: str | None,
    words: list[str],
    version: int | None,
    expect: list[str] | None,
    by: str | None,
    as_json: bool,
) -> None:
    flags.refuse_unknown(words)
    keys, given = words[::2], words[1::2]
    if len(keys) != len(given):
        raise InvalidInput(f"Fact {keys[-1]!r} has no value. Give each key, and then its JSON.")
    if len(set(keys)) < len(keys):
        raise InvalidInput("A key is given twice. Give each one value.")
    first = [] if version is None else [f"{keys[0]}={version}"]
    versions = flags.named([*first, *(expect or ())], "--expect", last=True)
    if (key := next((each for each in keys if each not in versions), None)) is not None:
        flag = "--expected-version N" if key == keys[0] else f"--expect {key}=N"
        raise InvalidInput(f"Give the version of {key!r} that you read, as {flag}. That of a new fact is 0.")
    with operations.restrict(load_app(target, db), "upgrade") as app:
        most = app._runtime.max_value_bytes
        values = {
            key: single(text, most, f"The value of {key!r}") for key, text in zip(keys, given, strict=True)
        }
        written = operations.as_stored(app, app.facts.put_many(values, expect=versions, by=by).values())
    show(written[0] if len(written) == 1 else written, lambda _: look.facts(written), as_json)


def history(db: str | None, key: str, as_json: bool) -> None:
    with operations.existing(db) as app:
        show(app.facts.history(key), look.facts, as_json)


def claim(db: str | None, key: str, agent: str, ttl: str, as_json: bool) -> int:
    with operations.existing(db) as app:
        marker = app.markers.claim(key, agent, ttl=durations.parse(ttl, "--ttl"))
    show(marker, look.marker, as_json)
    return 0 if marker.winner == agent else 3


def release(db: str | None, key: str, agent: str, as_json: bool) -> None:
    with operations.existing(db) as app:
        show(app.markers.release(key, agent), look.marker, as_json)


def triggers(db: str | None, without: str | None, as_json: bool) -> None:
    with operations.existing(db) as app:
        if without is not None:
            app.remove_trigger(without)
        show(app.triggers(), look.triggers, as_json)


def views(db: str | None, as_json: bool) -> None:
    with operations.existing(db) as app:
        show(app.views(), look.views, as_json)


def wait_for_view(
    db: str | None, name: str, position: int | None, timeout: str | None, as_json: bool
) -> None:
    with operations.existing(db) as app:
        show(app.view(name).wait(position, flags.timeout(timeout)), look.view, as_json)


def rebuild_view(db: str | None, name: str, as_json: bool) -> None:
    with operations.existing(db) as app:
        app.view(name).rebuild()
        show(app.view(name).status(), look.view, as_json)


def remove_view(db: str | None, name: str, force: bool, as_json: bool) -> None:
    with operations.existing(db) as app:
        app.view(name).remove(force=force)
        show(app.views(), look.views, as_json)
