"""How facts, markers, triggers, views and decisions look on a terminal."""

import json
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from orchestrator.cli.display import parts
from orchestrator.cli.display.parts import table_or, time, value, word
from orchestrator.cli.terminal import text
from orchestrator.coordination.decisions.status import DecisionStatus, Remark
from orchestrator.coordination.facts.queries import TriggerStatus
from orchestrator.coordination.markers.queries import Marker
from orchestrator.durations import in_words
from orchestrator.queries.views import ViewStatus
from orchestrator.saga.fact import Fact
from orchestrator.text import signed


def fact(one: Fact) -> RenderableType:
    return parts.facts(
        [
            ("key", one.key),
            ("version", str(one.version) if one.version else "0, since it was never written"),
            ("value", one.version and json.dumps(one.value, ensure_ascii=False)),
            ("written", one.at and f"{time(one.at)} by {_writer(one)}"),
        ]
    )


def facts(found: Sequence[Fact]) -> RenderableType:
    rows = [
        (each.key, each.version, value(each.value), each.at and time(each.at), _writer(each))
        for each in found
    ]
    return table_or("No facts.", ("key", "version", "value", "written", "by"), rows)


def marker(one: Marker) -> RenderableType:
    rows = [(signed(each.agent, each.via), each.sequence, time(each.expires_at)) for each in one.claims]
    if not rows:
        return text(f"Nobody claims {one.key}.")
    return Group(
        text(f"The winner of {one.key} is {one.winner}."),
        parts.table(("agent", "sequence", "expires"), rows),
    )


def markers(found: Sequence[Marker]) -> RenderableType:
    rows = [
        (
            each.key,
            signed(each.claims[0].agent, each.claims[0].via),
            len(each.claims),
            time(each.claims[0].expires_at),
        )
        for each in found
        if each.claims
    ]
    return table_or("No marker is claimed.", ("key", "winner", "claims", "winner's expires"), rows)


def triggers(found: Sequence[TriggerStatus]) -> RenderableType:
    rows = [(each.saga, each.saga_version, ", ".join(each.on), each.max_depth) for each in found]
    return table_or("No triggers.", ("saga", "version", "on", "max depth"), rows)


def view(one: ViewStatus) -> RenderableType:
    return views([one])


def views(found: Sequence[ViewStatus]) -> RenderableType:
    rows = [
        (
            *(each.name, word(each.state), f"{each.position:,}"),
            f"{each.lag:,} ({in_words(each.lag_seconds)})" if each.lag else "0",
            each.error or each.owner,
        )
        for each in found
    ]
    return table_or("No views.", ("view", "state", "position", "lag", "owner or error"), rows)


def decisions(found: Sequence[DecisionStatus]) -> RenderableType:
    rows = [
        (each.id, each.kind, _state(each), _choice(each), each.how, time(each.opened_at)) for each in found
    ]
    return table_or("No decisions.", ("decision", "kind", "state", "choice", "how", "opened"), rows)


def decision(status: DecisionStatus) -> RenderableType:
    heard = {each.voter for each in status.ballots if each.term == status.term}
    heard |= {each.bidder for each in status.bids if each.term == status.term}
    silent = [name for name in status.parties if name not in heard] if status.state == "open" else []
    for_others = [signed(each.voter, each.via) for each in status.ballots if each.via]
    for_others += [signed(each.bidder, each.via) for each in status.bids if each.via]
    return parts.facts(
        [
            (status.kind, status.id),
            ("state", _state(status) + text(f" at version {status.version}")),
            ("subject", status.subject is not None and value(status.subject)),
            ("term", status.term > 1 and status.term),
            ("require", status.require and value(status.require)),
            ("score", status.score and value(status.score)),
            ("choices", ", ".join(map(value, status.choices))),
            ("proposals", ", ".join(map(value, status.proposals))),
            ("choice", _choice(status)),
            ("how", status.how and f"{status.how}: {status.why}"),
            ("closes", status.deadline and time(status.deadline, "milliseconds")),
            ("for others", ", ".join(for_others)),
            ("waiting for", ", ".join(map(repr, silent))),
            ("task", status.task_id),
        ]
    )


def explained(status: DecisionStatus, remarks: Sequence[Remark]) -> RenderableType:
    rows = [
        (time(each.at, "milliseconds"), each.by and signed(each.by, each.via), each.what, each.reason)
        for each in remarks
    ]
    return Group(decision(status), Text(), parts.table(("when", "who", "what", "why"), rows, whole=["when"]))


def _writer(one: Fact) -> str:
    return f"{one.by}" + (f" in run {one.run_id}" if one.run_id else "")


def _state(status: DecisionStatus) -> Text:
    return text("open", "cyan") if status.state == "open" else word(status.state)


def _choice(status: DecisionStatus) -> str | None:
    return value(status.choice) if status.state == "decided" else None
