"""This module defines what a fault-injection test runs: a saga, or a call of an entity's handler."""

from typing import Any, NamedTuple

from orchestrator.app.orchestrator import Orchestrator
from orchestrator.app.run import Run
from orchestrator.errors import InvalidInput
from orchestrator.events.types import Amounts
from orchestrator.saga.compiler import Program
from orchestrator.saga.entity import Entity, Key, check_entity_key
from orchestrator.saga.registry import Registry
from orchestrator.saga.saga import Saga
from orchestrator.saga.workflow import Workflow
from orchestrator.testing.fault_injection.external_parties import ExternalInputs

_DEFAULT_KEY = "test"


class ProofSubject(NamedTuple):
    """A `ProofSubject` is what a fault-injection test runs: a saga and all the inputs that it receives.

    If the saga is a handler, `entity` has its kind of entity, and the key to call.
    """

    saga: Any
    program: Program
    input: Any
    external_inputs: ExternalInputs
    entity: tuple[Entity[Any], str] | None
    budget: Amounts | None = None

    def start(self, app: Orchestrator) -> Run[Any]:
        """Starts the run of one scenario."""
        run: Run[Any] = (
            app.start(self.saga, self.input, budget=self.budget)
            if self.entity is None
            else app.entity(*self.entity).send(self.saga, self.input)
        )
        return run


def subject_of(
    registry: Registry,
    saga: Saga | str,
    input: Any,
    key: Key | None,
    external_inputs: ExternalInputs,
    budget: Amounts | None,
) -> ProofSubject:
    """Finds the saga or handler to test, and registers it if it is new."""
    if (handler := _handler(registry, saga)) is None:
        program = registry.find(saga)
        if key is not None:
            raise InvalidInput(f"key= is for an entity's handler, which {program.graph.plan.saga!r} is not.")
        return ProofSubject(saga, program, input, external_inputs, None, budget)
    if budget is not None:
        raise InvalidInput(f"A call of an entity has no budget, and {handler.name!r} is an entity's handler.")
    entity = registry.entity(handler._state.__self__)  # type: ignore[union-attr]
    called = entity, check_entity_key(_DEFAULT_KEY if key is None else key)
    return ProofSubject(handler, registry.handler(entity, handler), input, external_inputs, called)


def _handler(registry: Registry, saga: object) -> Workflow[Any, Any] | None:
    """Returns the entity's handler that a saga or a saga's name stands for, if any."""
    if isinstance(saga, str):
        named = (each for entity in registry.entities() for each in entity._handlers.values())
        return max((each for each in named if each.name == saga), key=lambda each: each.version, default=None)
    return saga if isinstance(saga, Workflow) and saga._state is not None else None
