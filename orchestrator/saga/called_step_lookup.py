"""This module finds the steps that a saga's functions call, so that any worker can run or undo those calls.

A call is stored under its step's name, and a worker may have to undo it without having run its caller. The
worker looks for the step in this order: among the steps that the saga lists in `steps=`, among those that the
saga's code refers to, among those that the saga has called in this process, and among all the steps of the
process. It never chooses between two steps of the same name.
"""

import dis
import inspect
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
            if other is not step and (is_referred_to or not _is_declared_again(other, step)):
                raise self._clash(other, step)
        self._known[step.name] = step

    def check(self) -> None:
        """Raises if the saga's code refers to two steps of one name, or to a step that cannot be stored."""
        for steps in self._referred_to_by_name().values():
            if len(steps) > 1:
                raise self._clash(*steps[:2])
            steps[0]._require_storable()

    def _clash(self, one: AnyStep, other: AnyStep) -> DefinitionError:
        return DefinitionError(
            f"Saga {self._saga!r} uses two steps named {one.name!r}: {_origin(one)} and {_origin(other)}. "
            "Calls are stored by name, so give one of them another name=."
        )

    def _search(self) -> dict[str, list[AnyStep]]:
        found = self._referred_to_by_name()
        self._clashes = {name: steps for name, steps in found.items() if len(steps) > 1}
        known = self._known | {name: steps[0] for name, steps in found.items()}
        self._known = {name: step for name, step in known.items() if name not in self._clashes}
        self._searched_at = steady()
        return found

    def _referred_to_by_name(self, *, is_exact: bool = False) -> dict[str, list[AnyStep]]:
        found: dict[str, list[AnyStep]] = {}
        # Most programs that have only graphs declare no such step, and need no search.
        if not DECLARED:
            return found
        for step in _referred_to([*self._listed, *(each.call for each in self._functions())], is_exact):
            found.setdefault(step.name, []).append(step)
        for step in self._listed:
            found[step.name] = [each for each in found[step.name] if each in self._listed]
        # The exact search is slow, so it is used only to tell whether a clash is real.
        if not is_exact and any(len(steps) > 1 for steps in found.values()):
            return self._referred_to_by_name(is_exact=True)
        return found


def _is_declared_again(earlier: AnyStep, step: AnyStep) -> bool:
    """Returns whether a step replaces an earlier one, as when a notebook's cell or a module is run again."""
    old, new = (getattr(inspect.unwrap(each.fn), "__code__", None) for each in (earlier, step))
    return old is not new and _origin(earlier) == _origin(step) and "<" not in _origin(step)


def _origin(step: AnyStep) -> str:
    fn = step.fn.func if isinstance(step.fn, partial) else step.fn
    return f"{getattr(fn, '__module__', '')}.{getattr(fn, '__qualname__', type(fn).__qualname__)}"


def _referred_to(roots: list[object], is_exact: bool) -> Iterator[AnyStep]:
    """Yields the steps that some functions refer to, directly or through other functions and containers.

    It calls none of the user's code, so it reads attributes only from `__dict__`. With `is_exact`, a function
    that has `billing.charge` and `shipping.book` is not taken to refer to `shipping.charge` too.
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
            own = _attributes_by_variable(value.__code__) if is_exact else {}
            pending += [(each, own.get(name, names)) for name, each in _variables_of(value, names)]
        elif kind is MethodType:
            method: Any = value
            names = frozenset(_names_in(code)) if (code := getattr(method, "__code__", None)) else names
            pending += [(method.__func__, names), (method.__self__, names)]
        else:
            pending += [(each, names) for each in _parts_of(value, names)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


def _attributes_by_variable(code: CodeType) -> dict[str, frozenset[str]]:
    """Returns the attributes that some code reads, for each outer variable that it uses in no other way."""
    chains: dict[str, list[list[str]]] = {}
    pending = [code]
    for each in pending:
        pending += [constant for constant in each.co_consts if type(constant) is CodeType]
        chain: list[str] = []
        for instruction in dis.get_instructions(each):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
                chains.setdefault(instruction.argval, []).append(chain := [])
            elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chain.append(instruction.argval)
            elif instruction.opname != "EXTENDED_ARG":
                chain = []
    return {name: frozenset().union(*uses) for name, uses in chains.items() if all(uses)}


def _variables_of(fn: FunctionType, names: frozenset[str]) -> Iterator[tuple[str, object]]:
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        # A variable may have no value yet.
        with suppress(ValueError):
            yield name, cell.cell_contents
    yield from (("", each) for each in (*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()))
    if not _is_library(fn.__module__):
        yield from ((name, fn.__globals__[name]) for name in sorted(names) if name in fn.__globals__)


def _parts_of(value: Any, names: frozenset[str]) -> Iterable[object]:
    kind = type(value)
    if kind in (dict, list, tuple, set, frozenset):
        items = list(value.values() if kind is dict else value) if len(value) <= _MAX_ITEMS else []
        return [each for each in items if type(each) not in (str, int, float)]
    if kind is partial:
        return [value.func, value.args, value.keywords]
    if kind in (staticmethod, classmethod):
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
