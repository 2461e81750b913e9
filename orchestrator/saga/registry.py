"""The sagas that one application has code for."""

from collections.abc import Iterable

from orchestrator.errors import DefinitionError, NotFound, nearest
from orchestrator.rules.graph import Code
from orchestrator.saga.program import Program
from orchestrator.saga.saga import Saga


class Registry:
    def __init__(self, sagas: Iterable[Saga]) -> None:
        self._sagas: dict[tuple[str, int], Saga] = {}
        if not isinstance(sagas, Iterable):
            raise DefinitionError(f"sagas= takes a list of Saga objects, not {sagas!r}.")
        for saga in sagas:
            self._add(saga)

    def find(self, saga: Saga | str) -> Program:
        """A name gives its highest version. A `Saga` that is new here is registered."""
        if not isinstance(saga, str):
            return self._add(saga)
        known = list(self._sagas)
        versions = [version for name, version in known if name == saga]
        if not versions:
            names = sorted({name for name, _ in known})
            hint = nearest(saga, names) or f" It has: {', '.join(map(repr, names)) or 'none'}."
            raise NotFound(f"This application has no saga named {saga!r}.{hint}")
        return self._sagas[saga, max(versions)]._program()

    def program(self, name: str, version: int) -> Program | None:
        saga = self._sagas.get((name, version))
        return None if saga is None else saga._program()

    def has(self, code: Code) -> bool:
        program = self.program(code.saga, code.version)
        return program is not None and code in program.functions

    def codes(self) -> list[Code]:
        return [code for saga in list(self._sagas.values()) for code in saga._program().functions]

    def queues(self) -> set[str]:
        nodes = [node for saga in list(self._sagas.values()) for node in saga._program().graph.nodes.values()]
        return {action.queue for node in nodes for action in (node.do, node.undo) if action}

    def _add(self, saga: object) -> Program:
        if not isinstance(saga, Saga):
            raise DefinitionError(f"Expected a Saga, not {saga!r}.")
        program = saga._program()
        if self._sagas.setdefault((saga.name, saga.version), saga) is not saga:
            raise DefinitionError(
                f"Two sagas are named {saga.name!r} with version {saga.version}. "
                "Give one another name or version."
            )
        return program
