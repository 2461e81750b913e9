"""This module keeps the sagas whose code an application has, and applies the policy file to them."""

from collections.abc import Iterable
from typing import Any

from orchestrator.errors import DefinitionError, InvalidInput, NotFound, did_you_mean, short_repr
from orchestrator.events.plan import Plan, StepPlan, TaskPolicy
from orchestrator.limits import check_name
from orchestrator.rules.lanes import CodeRef
from orchestrator.rules.state import RunState, TaskState
from orchestrator.saga.called_step_lookup import AnyStep
from orchestrator.saga.compiler import CodeSettings, Program
from orchestrator.saga.entity import Entity
from orchestrator.saga.policy_precedence import Policies
from orchestrator.saga.policy_validation import Source, read_policies
from orchestrator.saga.saga import Saga
from orchestrator.saga.step import Step, own_settings


class Registry:
    """A `Registry` finds an application's compiled sagas by name and version."""

    def __init__(
        self, sagas: Iterable[Saga], policies: Source | None = None, entities: Iterable[Entity[Any]] = ()
    ) -> None:
        self._policies: Policies | None = None
        self._sagas: dict[tuple[str, int], Saga] = {}
        self._entities: dict[str, Entity[Any]] = {}
        # By saga, step and the caller's queue: the step's own plan, and the plan that its calls get.
        self._call_plans: dict[tuple[str, AnyStep, str], tuple[StepPlan, StepPlan]] = {}
        for saga in sagas:
            self._add(saga)
        for entity in entities:
            self.entity(entity)
        self._lists_sagas = bool(self._sagas)
        self.load_policies(policies)

    def load_policies(self, source: Source | None) -> None:
        """Reads a policy file of retry, timeout and circuit breaker settings.

        The saga and step names in the file are checked against the registered sagas, if there are any yet.
        """
        if source is not None:
            plans = [_with_called_steps(saga._program()) for saga in self._sagas.values()]
            self._policies, self._call_plans = read_policies(source, plans), {}

    @property
    def has_policies_for_starts(self) -> bool:
        return self._policies is not None and self._policies.has_settings_for_starts

    def with_policies(self, program: Program) -> Program:
        """Returns a compiled saga with the policy file's settings applied, as a new run would get it."""
        return program if self._policies is None else self._policies.apply(program)

    def call_plan(self, saga: str, step: AnyStep, queue: str) -> StepPlan:
        """Returns the settings for a call of a step, by a function of this saga that runs on this queue."""
        known = self._call_plans.get((saga, step, queue))
        if known is None or known[0] is not step._plan:
            plan = self._call_with_policies(saga, _on_queue(step, queue), _own_settings(step))
            known = self._call_plans[saga, step, queue] = step._plan, plan
        return known[1]

    def policy_for(self, state: RunState, task: TaskState) -> TaskPolicy | None:
        """Returns the retry policy and timeout that the policy file gives a task that is being claimed.

        Returns None if they are the same as those stored when the task's run started.
        """
        if self._policies is None or task.role == "hook":
            return None
        plan, action = state.graph.plan, task.action
        if (program := self.program(plan.saga, plan.version)) is None:
            return None
        own = program.own
        if task.step_call is not None:
            step = program.called and program.called.find(task.node.plan.name)
            own = _own_settings(step) if step else None
        elif plan.workflow:
            return None
        policy = self._policies.for_task(plan.saga, task.node.plan, task.role, own)
        return None if (policy.retry, policy.timeout) == (action.retry, action.timeout) else policy

    def latest(self, name: str) -> Program | None:
        versions = [version for known, version in list(self._sagas) if known == name]
        return self.with_policies(self._sagas[name, max(versions)]._program()) if versions else None

    def names(self) -> list[str]:
        return sorted({saga.name for saga in self._all()})

    def find(self, saga: Saga | str) -> Program:
        """Returns the compiled saga from which to start a run, with the policy file applied.

        A name selects the saga's highest version. A `Saga` object is registered if it is new.
        """
        if isinstance(saga, str):
            program = self.latest(check_name(saga, "A saga's name"))
        else:
            program = self.with_policies(self._add(saga))
        if program is None:
            names = self.names()
            hint = did_you_mean(saga, names) or f" It has: {', '.join(map(repr, names)) or 'none'}."
            raise NotFound(f"This application has no saga named {saga!r}.{hint}")
        if program.workflow is not None and program.workflow.state is not None:
            raise InvalidInput(
                f"{program.graph.plan.saga!r} is a handler of an entity, so it needs a key. Call it through "
                "app.entity or ctx.entity."
            )
        return program

    def entity(self, entity: Entity[Any] | str) -> Entity[Any]:
        """Returns a kind of entity. An `Entity` object is registered, with its handlers, if it is new."""
        if isinstance(entity, str):
            if entity not in self._entities:
                hint = did_you_mean(entity, self._entities)
                raise NotFound(f"This application has no entity named {entity!r}.{hint}")
            return self._entities[entity]
        if not isinstance(entity, Entity):
            raise DefinitionError(f"Expected an Entity, not {short_repr(entity)}.")
        if self._entities.setdefault(entity.name, entity) is not entity:
            raise DefinitionError(f"Two entities are named {entity.name!r}. Give one another name.")
        for handler in list(entity._handlers.values()):
            self._add(handler)
        return entity

    def entities(self) -> list[Entity[Any]]:
        return list(self._entities.values())

    def handler(self, entity: Entity[Any], handler: object) -> Program:
        """Returns the compiled saga of an entity's handler, with the policy file applied."""
        return self.with_policies(self._add(entity._find(handler)))

    def program(self, name: str, version: int) -> Program | None:
        if (name, version) not in self._sagas:
            self._add_new_handlers()
        saga = self._sagas.get((name, version))
        return None if saga is None else saga._program()

    def is_unlisted(self, saga: Saga) -> bool:
        """Returns whether the application was given a list of sagas, and this saga is not registered."""
        return self._lists_sagas and (saga.name, saga.version) not in self._sagas

    def has(self, code: CodeRef) -> bool:
        program = self.program(code.saga, code.version)
        return program is not None and program.function(code) is not None

    def codes(self) -> list[CodeRef]:
        """Returns an identifier for every function that the registered sagas have."""
        return [code for saga in self._all() for code in saga._program().codes()]

    def queues(self) -> set[str]:
        programs = [saga._program() for saga in self._all()]
        queues = {action.queue for each in programs for _, _, action in each.graph.actions()}
        for step in (step for each in programs if each.called for step in each.called.all()):
            queues |= {
                options["queue"]
                for options in (step._options, step._undo_options or {})
                if "queue" in options
            }
        return queues

    def _all(self) -> list[Saga]:
        self._add_new_handlers()
        return list(self._sagas.values())

    def _add_new_handlers(self) -> None:
        """Registers the handlers that have been declared since their entity was registered."""
        for entity in self.entities():
            for handler in list(entity._handlers.values()):
                if (handler.name, handler.version) not in self._sagas:
                    self._add(handler)

    def _call_with_policies(self, saga: str, step: StepPlan, own: CodeSettings) -> StepPlan:
        return step if self._policies is None else self._policies.for_step(saga, step, own)

    def _add(self, saga: object) -> Program:
        if not isinstance(saga, Saga):
            hint = " Call it from a @workflow, and start that." if isinstance(saga, Step) else ""
            raise DefinitionError(f"Expected a Saga or a @workflow, not {short_repr(saga)}.{hint}")
        program = saga._program()
        if (saga.name, saga.version) not in self._sagas:
            saga._called.check()
        if self._sagas.setdefault((saga.name, saga.version), saga) is not saga:
            raise DefinitionError(
                f"Two sagas are named {saga.name!r} with version {saga.version}. "
                "Give one another name or version."
            )
        return program


def _own_settings(step: AnyStep) -> CodeSettings:
    return frozenset(own_settings(step.name, step._options, step._undo_options or {}))


def _on_queue(step: AnyStep, queue: str) -> StepPlan:
    """Returns a step's settings, with its caller's queue wherever the step names none."""
    plan = step._plan
    if "queue" in step._options or queue == plan.do.queue:
        return plan
    changes = {"do": plan.do.model_copy(update={"queue": queue})}
    if plan.undo is not None and "queue" not in (step._undo_options or {}):
        changes["undo"] = plan.undo.model_copy(update={"queue": queue})
    return plan.model_copy(update=changes)


def _with_called_steps(program: Program) -> Plan:
    """Returns a saga's plan with the steps that a policy file may name, which include those that it calls."""
    plan, called = program.graph.plan, program.called.all() if program.called else []
    steps = (*(() if plan.workflow else plan.steps), *(step._plan for step in called))
    return plan.model_copy(update={"steps": steps})
