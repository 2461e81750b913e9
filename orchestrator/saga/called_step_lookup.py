"""This module finds the steps that a saga's functions call, so that any worker can run or undo those calls.

A call is stored under its step's name, and a worker may have to undo it without having run its caller. The
worker looks for the step in this order: among the steps that the saga lists in `steps=`, among those that the
saga's code refers to, among those that the saga has called in this process, and among all the steps of the
process. It never chooses between two steps of the same name.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from orchestrator.clock import steady
from orchestrator.errors import DefinitionError
from orchestrator.rules.lanes import CALL_PARTS
from orchestrator.saga.called_step import DECLARED, CalledStep
from orchestrator.saga.user_functions import Function

AnyStep = CalledStep[..., Any]

# These bound the search through a saga's code.
_MAX_VISITED = 20_000
_MAX_ITEMS = 1_000
# A step that was not found is looked for again after this long, since it may have been imported by then.
_SEARCH_AGAIN_S = 1.0


class CalledSteps:
    """`CalledSteps` finds, by name, the steps that one saga's functions call."""

    def __init__(self, saga: str, listed: Iterable[AnyStep], functions: Callable[[], list[Function]]) -> None:
        self._saga, self._listed, self._functions = saga, list(listed), functions
        self._known: dict[str, AnyStep] = {}
        # The names under which the saga's code refers to more than one step, each with those steps.
        self._clashes: dict[str, list[AnyStep]] = {}
        self._searched_at: float | None = None

    def all(self) -> list[AnyStep]:
        """Returns the steps that the saga is known to call."""
        if self._searched_at is None:
            self._search()
        return list(self._known.values())

    def find(self, name: str) -> AnyStep | None:
        """Returns the step that the saga's calls of this name stand for, if there is exactly one."""
        if name not in self._known and (
            self._searched_at is None or steady() > self._searched_at + _SEARCH_AGAIN_S
        ):
            self._search()
        if name not in self._known and name not in self._clashes:
            # Another thread may be declaring a step.
            with suppress(RuntimeError):
                if len(found := [each for each in DECLARED if each.name == name]) == 1:
                    self._known.setdefault(name, found[0])
        return self._known.get(name)

    def admit(self, step: AnyStep) -> None:
        """Notes that the saga calls this step. Raises `DefinitionError` if another step has the same name."""
        if self._known.get(step.name) is step:
            return
        is_referred_to = step.name in self._search()
        others = self._clashes.get(step.name) or [self._known.setdefault(step.name, step)]
        for other in others:
            # A notebook or a reloaded module declares the same step again.
            if other is not step and (
                is_referred_to or _origin(other) != _origin(step) or "<locals>" in _origin(step)
            ):
                raise DefinitionError(
                    f"Saga {self._saga!r} uses two steps named {step.name!r}: {_origin(other)} and "
                    f"{_origin(step)}. Calls are stored by name, so give one of them another name=."
                )
        self._known[step.name] = step

    def _search(self) -> dict[str, list[AnyStep]]:
        found: dict[str, list[AnyStep]] = {}
        for step in _referred_to([*self._listed, *(each.call for each in self._functions())]):
            found.setdefault(step.name, []).append(step)
        for step in self._listed:
            found[step.name] = [each for each in found[step.name] if each in self._listed]
        self._clashes = {name: steps for name, steps in found.items() if len(steps) > 1}
        known = self._known | {name: steps[0] for name, steps in found.items()}
        self._known = {name: step for name, step in known.items() if name not in self._clashes}
        self._searched_at = steady()
        return found


def _origin(step: AnyStep) -> str:
    return f"{getattr(step.fn, '__module__', '')}.{getattr(step.fn, '__qualname__', step.name)}"


def _referred_to(roots: list[object]) -> Iterator[AnyStep]:
    """Yields the steps that some functions refer to, directly or through other functions and containers.

    It calls none of the user's code, so it reads attributes only from `__dict__`.
    """
    # Each value comes with the names in the code that refers to it. Only those attributes are followed.
    pending: list[tuple[object, frozenset[str]]] = [(root, frozenset({"__call__"})) for root in roots]
    seen: dict[tuple[int, frozenset[str]], object] = {}
    for value, names in islice(pending, _MAX_VISITED):
        kind = type(value)
        key = id(value), frozenset() if kind is FunctionType or issubclass(kind, CalledStep) else names
        if key in seen:
            continue
        seen[key] = value
        if issubclass(kind, CalledStep):
            step: Any = value
            yield step
            pending += [(each.call, names) for each in map(step._function, CALL_PARTS.values()) if each]
        elif type(value) is FunctionType:
            names = frozenset(_names_in(value.__code__))
            pending += [(each, names) for each in _variables_of(value, names)]
        else:
            pending += [(each, names) for each in _parts_of(value, names)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


def _variables_of(fn: FunctionType, names: frozenset[str]) -> Iterator[object]:
    for cell in fn.__closure__ or ():
        # A variable may have no value yet.
        with suppress(ValueError):
            yield cell.cell_contents
    yield from (*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values())
    if not _is_library(fn.__module__):
        yield from (fn.__globals__[name] for name in sorted(names) if name in fn.__globals__)


def _parts_of(value: Any, names: frozenset[str]) -> Iterable[object]:
    kind = type(value)
    if kind in (dict, list, tuple, set, frozenset):
        items = list(value.values() if kind is dict else value) if len(value) <= _MAX_ITEMS else []
        return [each for each in items if type(each) not in (str, int, float)]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if kind in (MethodType, staticmethod, classmethod):
        return [value.__func__]
    is_namespace = issubclass(kind, type | ModuleType)
    if _is_library(
        value.__name__ if kind is ModuleType else value.__module__ if is_namespace else kind.__module__
    ):
        return []
    try:
        own = object.__getattribute__(value, "__dict__")
    except AttributeError:
        own = {}
    return [*(own[name] for name in sorted(names) if name in own), *([] if is_namespace else [kind])]


def _is_library(module: object) -> bool:
    package = str(module).partition(".")[0]
    return package == "orchestrator" or (package in sys.stdlib_module_names and package != "__main__")
