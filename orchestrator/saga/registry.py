"""This module keeps the sagas whose code an application has, and applies the policy file to them."""

from collections.abc import Iterable

from orchestrator.errors import DefinitionError, NotFound, did_you_mean, short_repr
from orchestrator.events.plan import TaskPolicy
from orchestrator.limits import check_name
from orchestrator.rules.lanes import CodeRef
from orchestrator.rules.state import RunState, TaskState
from orchestrator.saga.compiler import Program
from orchestrator.saga.policy_precedence import Policies
from orchestrator.saga.policy_validation import Source, read_policies
from orchestrator.saga.saga import Saga


class Registry:
    """A `Registry` finds an application's compiled sagas by name and version."""

    def __init__(self, sagas: Iterable[Saga], policies: Source | None = None) -> None:
        self._policies: Policies | None = None
        self._sagas: dict[tuple[str, int], Saga] = {}
        for saga in sagas:
            self._add(saga)
        self._lists_sagas = bool(self._sagas)
        self.load_policies(policies)

    def load_policies(self, source: Source | None) -> None:
        """Reads a policy file of retry, timeout and circuit breaker settings.

        The saga and step names in the file are checked against the registered sagas, if there are any yet.
        """
        if source is not None:
            self._policies = read_policies(
                source, [saga._program().graph.plan for saga in self._sagas.values()]
            )

    @property
    def has_policies_for_starts(self) -> bool:
        return self._policies is not None and self._policies.has_settings_for_starts

    def with_policies(self, program: Program) -> Program:
        """Returns a compiled saga with the policy file's settings applied, as a new run would get it."""
        return program if self._policies is None else self._policies.apply(program)

    def policy_for(self, state: RunState, task: TaskState) -> TaskPolicy | None:
        """Returns the retry policy and timeout that the policy file gives a task that is being claimed.

        Returns None if they are the same as those stored when the task's run started.
        """
        if self._policies is None or task.role == "hook":
            return None
        plan, action = state.graph.plan, task.action
        if (program := self.program(plan.saga, plan.version)) is None:
            return None
        policy = self._policies.for_task(plan.saga, task.node.plan, task.role, program.own)
        return None if (policy.retry, policy.timeout) == (action.retry, action.timeout) else policy

    def latest(self, name: str) -> Program | None:
        versions = [version for known, version in list(self._sagas) if known == name]
        return self.with_policies(self._sagas[name, max(versions)]._program()) if versions else None

    def names(self) -> list[str]:
        return sorted({name for name, _ in list(self._sagas)})

    def find(self, saga: Saga | str) -> Program:
        """Returns the compiled saga from which to start a run, with the policy file applied.

        A name selects the saga's highest version. A `Saga` object is registered if it is new.
        """
        if not isinstance(saga, str):
            return self.with_policies(self._add(saga))
        program = self.latest(check_name(saga, "A saga's name"))
        if program is None:
            names = self.names()
            hint = did_you_mean(saga, names) or f" It has: {', '.join(map(repr, names)) or 'none'}."
            raise NotFound(f"This application has no saga named {saga!r}.{hint}")
        return program

    def program(self, name: str, version: int) -> Program | None:
        saga = self._sagas.get((name, version))
        return None if saga is None else saga._program()

    def is_unlisted(self, saga: Saga) -> bool:
        """Returns whether the application was given a list of sagas, and this saga is not registered."""
        return self._lists_sagas and (saga.name, saga.version) not in self._sagas

    def has(self, code: CodeRef) -> bool:
        program = self.program(code.saga, code.version)
        return program is not None and code in program.functions

    def codes(self) -> list[CodeRef]:
        """Returns an identifier for every function that the registered sagas have."""
        return [code for saga in list(self._sagas.values()) for code in saga._program().functions]

    def queues(self) -> set[str]:
        graphs = [saga._program().graph for saga in list(self._sagas.values())]
        return {action.queue for graph in graphs for _, _, action in graph.actions()}

    def _add(self, saga: object) -> Program:
        if not isinstance(saga, Saga):
            raise DefinitionError(f"Expected a Saga, not {short_repr(saga)}.")
        program = saga._program()
        if self._sagas.setdefault((saga.name, saga.version), saga) is not saga:
            raise DefinitionError(
                f"Two sagas are named {saga.name!r} with version {saga.version}. "
                "Give one another name or version."
            )
        return program
