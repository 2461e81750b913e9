"""The `escalations` and `resolve` commands."""

import gc
import sys
from dataclasses import replace
from typing import NamedTuple

from orchestrator.app import escalations, operations
from orchestrator.app.escalations import ResolutionInput
from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.run import Run
from orchestrator.cli import terminal
from orchestrator.cli.display import inbox_views, parts
from orchestrator.cli.inputs import flags
from orchestrator.cli.inputs.run_inputs import single
from orchestrator.cli.load_app import load_app
from orchestrator.cli.terminal import show, text
from orchestrator.coordination.decisions.handle import Decision
from orchestrator.errors import InvalidInput, NotFound, Refused
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.limits import MAX_PAGE, check_name
from orchestrator.queries import escalations as escalation_queries
from orchestrator.queries.escalations import EscalationFilter


class Filters(NamedTuple):
    saga: str | None
    step: str | None
    labels: list[str] | None
    error_type: str | None

    def checked(self, after: str | None = None, limit: int = MAX_PAGE) -> EscalationFilter:
        return escalations.inbox_filter(
            self.saga, self.step, flags.labels(self.labels), self.error_type, after, limit
        )


class ResolveFlags(NamedTuple):
    action: str
    by: str | None
    reason: str
    result: str | None
    expected_version: int | None
    rate: str | None
    dry_run: bool


def list_open(
    db: str | None, which: str | None, filters: Filters, after: str | None, limit: int, as_json: bool
) -> None:
    wanted = filters.checked(after, limit)
    with operations.existing(db) as app:
        if which is not None:
            stream, version = _meant(app, which)
            wanted = replace(wanted, stream=stream, version=version)
        found = escalations.listed(app._runtime, wanted)
    show(found, inbox_views.reports if which is not None and found else inbox_views.summary, as_json)
    terminal.offer_more(found, limit, as_json)


def resolve(
    db: str | None, target: str | None, chosen: flags.Choice[Filters], answer: ResolveFlags, as_json: bool
) -> int:
    with operations.restrict(load_app(target, db), "upgrade") as app:
        runtime, result = app._runtime, single(answer.result, app._runtime.max_value_bytes, "--result")
        by = runtime.actor if answer.by is None else answer.by
        verdict = ResolutionInput(answer.action, by, answer.reason, result, answer.expected_version)
        ids = [_one_id(app, each) for each in chosen.ids] or _ids(app, chosen.filters.checked())
        of_steps = any(escalations.place_of(each)[0].startswith(RUN_PREFIX) for each in ids)
        if answer.result is not None and of_steps and target is None and not as_json:
            terminal.complain("Without --app, the result is not checked against the step's type.", "note")
        if len(chosen.ids) == 1 and not answer.dry_run and answer.rate is None:
            escalations.resolve_one(runtime, ids[0], verdict)
            found = _owner(app, escalations.place_of(ids[0])[0]).status()
            show(found, inbox_views.standing, as_json)
            return 0
        if answer.expected_version is not None and len(chosen.ids) != 1:
            raise InvalidInput("--expected-version is that of one run, so it goes with one ID.")
        # Folding thousands of runs makes many objects and no cycles, so most collections would be in vain.
        gc.set_threshold(100_000)
        done = escalations.resolve_many(runtime, ids, verdict, answer.rate, dry_run=answer.dry_run)
    show(done, lambda _: inbox_views.outcome(done, answer.action, answer.dry_run), as_json)
    for escalation, why in [] if as_json else list(done.refused.items())[: parts.MAX_LISTED]:
        terminal.console(sys.stderr).print(text(f"{escalation}: {why}"), soft_wrap=True)
    return 3 if done.refused else 0


def _owner(app: Orchestrator, stream: str) -> Run | Decision:
    kind, _, name = stream.partition(":")
    return app.get(name) if kind == "run" else app.decisions.get(name)


def _meant(app: Orchestrator, word: str) -> tuple[str, int | None]:
    """An escalation's id, or else a run's, which may have an @ too."""
    try:
        stream, version = escalations.place_of(word)
        _owner(app, stream)
    except NotFound:
        return RUN_PREFIX + app.get(check_name(word, "The id")).id, None
    return stream, version


def _one_id(app: Orchestrator, word: str) -> str:
    stream, version = _meant(app, word)
    ids = [word] if version is not None else _ids(app, EscalationFilter(stream=stream, limit=4))
    if not ids:
        raise Refused(f"Run {word!r} has no open escalation.")
    if len(ids) > 1:
        raise InvalidInput(
            f"Run {word!r} has several open escalations. Name one, such as {' or '.join(ids[:3])}."
        )
    return ids[0]


def _ids(app: Orchestrator, wanted: EscalationFilter) -> list[str]:
    return list(
        map(
            escalations.id_of,
            app._runtime.read(lambda connection, _: escalation_queries.search(connection, wanted)),
        )
    )
