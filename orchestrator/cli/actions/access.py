"""The work of the commands about tokens."""

from typing import Any

from rich.console import RenderableType

from orchestrator import parsing
from orchestrator.app import operations
from orchestrator.app.tokens import TokenStatus
from orchestrator.cli.display import parts
from orchestrator.cli.terminal import complain, print_json, show, text


def create(
    db: str | None, name: str, scopes: list[str], expires: str | None, as_json: bool, **names: Any
) -> None:
    listed: list[Any] = [scope.strip() for each in scopes for scope in each.split(",")]
    when = parsing.age_or_time(expires, "--expires", "a duration such as 30d")
    with operations.existing(db) as app:
        secret = app.tokens.create(name, listed, expires=when, **names)
    if as_json:
        print_json({"name": name, "token": secret})
    else:
        print(secret)
        complain("Keep it now. Only its hash is stored.", "note")


def revoke(db: str | None, name: str, as_json: bool) -> None:
    with operations.existing(db) as app:
        app.tokens.revoke(name)
        show(app.tokens.list(), lambda _: text(f"Token {name} is revoked."), as_json)


def listed(db: str | None, as_json: bool) -> None:
    with operations.existing(db) as app:
        show(app.tokens.list(), _table, as_json)


def _table(found: list[TokenStatus]) -> RenderableType:
    rows = [
        (
            *(each.name, ", ".join(each.scopes), ", ".join(each.acts_as)),
            *(", ".join(names or ["all"]) for names in (each.sagas, each.queues)),
            "expired" if each.expired else parts.time(each.expires_at) if each.expires_at else "never",
            *(parts.time(each.created_at), each.created_by),
        )
        for each in found
    ]
    return parts.table_or(
        "No tokens. `orchestrator token create NAME --scope read` makes one.",
        ("name", "scopes", "acts as", "sagas", "queues", "expires", "made", "by"),
        rows,
    )
