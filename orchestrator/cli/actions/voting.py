"""The work of the commands about decisions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, NamedTuple

from orchestrator import durations
from orchestrator.app import operations
from orchestrator.cli.display import coordination_views as look
from orchestrator.cli.inputs import flags
from orchestrator.cli.inputs.run_inputs import single
from orchestrator.cli.terminal import offer_more, show
from orchestrator.coordination.decisions.handle import NOT_OFFERS, Decision
from orchestrator.coordination.decisions.state import Phase
from orchestrator.errors import InvalidInput
from orchestrator.events.decisions import Kind


class Common(NamedTuple):
    """The flags that open any kind."""

    db: str | None
    id: str
    timeout: str
    authorities: list[str] | None
    subject: str | None
    as_json: bool

    def open(self, kind: Kind, **settings: Any) -> None:
        with operations.existing(self.db) as app:
            decision = getattr(app.decisions, kind)(
                self.id,
                timeout=durations.parse(self.timeout, "--timeout"),
                authorities=self.authorities or (),
                subject=single(self.subject, app._runtime.max_value_bytes, "--subject"),
                **settings,
            )
            show(decision.status(), look.decision, self.as_json)


def listing(
    db: str | None,
    prefix: str,
    state: Phase | None,
    kind: Kind | None,
    after: str | None,
    limit: int,
    as_json: bool,
) -> None:
    with operations.existing(db) as app:
        page = app.decisions.list(prefix, state=state, kind=kind, after=after, limit=limit)
    show(page, look.decisions, as_json)
    offer_more(page, limit, as_json)


def vote(
    common: Common,
    voters: list[str],
    default: str,
    choices: list[str] | None,
    tie_breaker: str | None,
    tie_choice: str | None,
) -> None:
    weights = flags.named([each if "=" in each else f"{each}=1" for each in voters], "--voter", last=True)
    common.open(
        "vote",
        voters=weights,
        default=flags.choice(default, "--default"),
        choices=[flags.choice(each, "--choice") for each in choices] if choices else None,
        tie_breaker=tie_breaker,
        tie_choice=None if tie_choice is None else flags.choice(tie_choice, "--tie-choice"),
    )


def offers(pairs: list[str] | None) -> dict[str, Any]:
    found = flags.named(pairs, "--offer")
    if taken := found.keys() & {"cost", *NOT_OFFERS}:
        raise InvalidInput(f"An offer cannot be named {min(taken)!r}.")
    return found


@contextmanager
def taking_part(db: str | None, words: list[str], as_json: bool) -> Iterator[Decision]:
    """`words` are the command's arguments, of which the first is the id."""
    flags.refuse_unknown(words)
    with operations.existing(db) as app:
        yield (decision := app.decisions.get(words[0]))
        show(decision.status(), look.decision, as_json)


def explain(db: str | None, decision_id: str, wait: bool, timeout: str | None, as_json: bool) -> None:
    with operations.existing(db) as app:
        decision = app.decisions.get(decision_id)
        status = decision.wait(flags.timeout(timeout)) if wait or timeout else decision.status()
        remarks = decision.explain()
    show(asdict(status) | {"remarks": remarks}, lambda _: look.explained(status, remarks), as_json)
