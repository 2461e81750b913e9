"""This module defines `Trigger`, which starts a run whenever a shared fact (a versioned value) is written."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields

from orchestrator.errors import DefinitionError, short_repr
from orchestrator.limits import MAX_TRIGGER_DEPTH, check_int, check_list_of, check_names
from orchestrator.saga.fact import Fact
from orchestrator.saga.saga import Saga

_FACT_FIELDS = {field.name for field in fields(Fact)}


@dataclass(frozen=True, slots=True)
class Trigger:
    """A `Trigger` starts one run for each new version of certain shared facts (versioned values under keys).

    `on` gives the patterns of the keys, in which `*` stands for any text. The run's input is the `Fact`. A
    triggered run may write a fact and so trigger another run. If such a chain of more than `max_depth` runs
    has led to a run, that run is escalated to an operator before its first step. An application stores its
    triggers when it is first used, and from then on they apply to the facts that any process writes.
    """

    saga: Saga
    _: KW_ONLY
    on: str | Sequence[str]
    max_depth: int = 10

    def __post_init__(self) -> None:
        if not isinstance(self.saga, Saga):
            raise DefinitionError(f"A Trigger takes a Saga first, and then on=, not {short_repr(self.saga)}.")
        of = f"of the trigger of saga {self.saga.name!r}"
        patterns = tuple(check_names(self.on, f"A pattern {of}", DefinitionError))
        if not patterns:
            raise DefinitionError(f"on= {of} is empty, so it would never fire.")
        check_int(self.max_depth, f"max_depth {of}", 1, MAX_TRIGGER_DEPTH, DefinitionError)
        object.__setattr__(self, "on", patterns)


def checked_triggers(triggers: Iterable[Trigger]) -> list[Trigger]:
    """Checks an application's `triggers=`, the rules that start a run when a shared value changes.

    A saga may have only one trigger, and must accept the changed value, a `Fact`, as its input.
    """
    found: dict[str, Trigger] = {}
    for trigger in check_list_of(triggers, Trigger, "triggers"):
        if found.setdefault(trigger.saga.name, trigger) != trigger:
            raise DefinitionError(
                f"Saga {trigger.saga.name!r} has two triggers. Give one all the patterns, as a list."
            )
        shape = trigger.saga._program().input.json_schema(by_alias=False)
        if shape.get("type", "object") != "object" or {*shape.get("required", ())} - _FACT_FIELDS:
            raise DefinitionError(f"Saga {trigger.saga.name!r} has a trigger, so it needs input=Fact[...].")
    return list(found.values())
