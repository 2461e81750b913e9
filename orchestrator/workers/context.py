"""The `Context` that an attempt is given."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from orchestrator.engine.claims import Grant
from orchestrator.errors import DefinitionError, InvalidInput, nearest
from orchestrator.saga.codec import Codec
from orchestrator.saga.program import Program
from orchestrator.saga.step import Step, name_of


class StoredDataMismatch(BaseException):
    """What is stored no longer fits the code. Not an `Exception`, so that a step does not swallow it."""


class MisusedContext(DefinitionError):
    """A step asked for what it can never have, so another attempt would not help."""


class AttemptContext:
    __slots__ = ("_grant", "_program", "cancelled", "deps", "input", "worker")

    def __init__(self, grant: Grant, program: Program, worker: str, deps: Any) -> None:
        self._grant = grant
        self._program = program
        self.worker = worker
        self.deps = deps
        self.cancelled = False
        self.input: Any = None

    @property
    def run_id(self) -> str:
        return self._grant.state.id

    @property
    def labels(self) -> Mapping[str, str]:
        return MappingProxyType(self._grant.state.labels)

    @property
    def attempt(self) -> int:
        return self._grant.attempt

    @property
    def fence(self) -> int:
        return self._grant.fence

    @property
    def idempotency_key(self) -> str:
        return self._grant.idempotency_key

    @property
    def forward_key(self) -> str:
        return self._grant.forward_key

    def result(self, step: Step[Any] | str) -> Any:
        name, state, own = name_of(step), self._grant.state, self._grant.task
        if name not in self._program.results:
            raise MisusedContext(f"There is no step named {name!r}.{nearest(name, self._program.results)}")
        graph = state.graph
        # An undo may also read its own step, which has no result if it failed.
        if name not in graph.nodes or not (
            graph.follows(own.node.name, name) or (own.compensation and name == own.node.name)
        ):
            problem = f"Step {own.node.name!r} asks for the result of {name!r}, which it does not follow"
            if graph.digest != self._program.graph.digest:
                raise StoredDataMismatch(f"{problem} in the plan that this run started with.")
            raise MisusedContext(f"{problem}. Add it to after=.")
        task = state.forward[name]
        return self._result_of(name, task.result) if task.phase == "completed" else None

    def _arguments(self) -> tuple[Any, ...]:
        """Decodes what the function is given, so that a mismatch shows before any effect."""
        task = self._grant.task
        self.input = _decode(self._program.input, self._grant.state.input, "The run's stored input")
        if not task.compensation:
            return (self,)
        return self, None if task.subject is None else self._result_of(task.node.name, task.subject)

    def _result_of(self, step: str, stored: Any) -> Any:
        return _decode(self._program.results[step], stored, f"The stored result of step {step!r}")


def _decode(codec: Codec, stored: Any, what: str) -> Any:
    try:
        return codec.decode(stored, what)
    except InvalidInput as error:
        raise StoredDataMismatch(str(error)) from None
    except Exception as error:
        raise StoredDataMismatch(f"{what} could not be decoded: {error!r}.") from error
