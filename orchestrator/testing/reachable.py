"""Walks the objects that a user's functions can reach: their variables, and what those hold."""

import inspect
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

MAX_OBJECTS = 20_000
_MAX_DEPTH = 8
_LIBRARIES = tuple({sysconfig.get_path(each) for each in ("stdlib", "platstdlib", "purelib", "platlib")})


def reachable(roots: Iterable[tuple[str, object]]) -> Iterator[tuple[str, Any]]:
    """The nearest first, each with the expression that names it."""
    seen: dict[int, object] = {}
    pending = deque((name, root, 0) for name, root in roots)
    while pending and len(seen) < MAX_OBJECTS:
        name, value, depth = pending.popleft()
        if type(value) in (int, float):
            yield name, value
        elif depth < _MAX_DEPTH and id(value) not in seen:
            seen[id(value)] = value
            yield name, value
            pending += ((inner, each, depth + 1) for inner, each in parts_of(name, value))


def parts_of(name: str, value: Any) -> list[tuple[str, object]]:
    """What the user's own code can reach from it. Libraries keep caches and counters, so they stay closed."""
    kind = type(value)
    if issubclass(kind, dict):
        items = islice(list(dict.items(value)), MAX_OBJECTS)
        return [(f"{name}[{key!r}]", each) for key, each in items if type(key) in (str, int)]
    if kind is partial:
        return [(name, each) for each in (value.func, *value.args, *value.keywords.values())]
    if kind is MethodType:
        return [(name, value.__func__), (type(value.__self__).__name__, value.__self__)]
    if kind is FunctionType:
        return _variables(value)
    is_namespace = issubclass(kind, type | ModuleType)
    if kind is not SimpleNamespace and not _is_users(value if is_namespace else kind):
        return []
    fields = dict(getattr(value, "__dict__", {}))
    slots = (each for each in vars(kind).values() if inspect.ismemberdescriptor(each) and not is_namespace)
    fields |= {each.__name__: getattr(value, each.__name__, None) for each in slots}
    own = [(f"{name}.{field}", each) for field, each in fields.items() if not str(field).startswith("__")]
    return own if is_namespace else [*own, (kind.__name__, kind)]


def _variables(function: Any) -> list[tuple[str, object]]:
    found = [("", function.__wrapped__)] if "__wrapped__" in vars(function) else []
    if not _is_users(function):
        return found
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found.append((name, cell.cell_contents))
        except ValueError:
            continue
    codes = [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        found += (
            (name, function.__globals__[name]) for name in code.co_names if name in function.__globals__
        )
    return found


def _is_users(thing: Any) -> bool:
    """Of a module, a class or a function."""
    name = str(thing.__name__ if inspect.ismodule(thing) else thing.__module__)
    if name.partition(".")[0] in ("orchestrator", *sys.builtin_module_names):
        return False
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return not str(file).startswith(_LIBRARIES)
