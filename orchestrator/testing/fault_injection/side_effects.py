"""This module counts the side effects of a saga under test, without help from the user's `check` function.

It sees changes to the data that the user's functions can reach, HTTP requests, and emails.
"""

import inspect
import re
import sys
import sysconfig
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from orchestrator.testing.fault_injection.faults import without_ids

_MAX_OBJECTS = 20_000
_MAX_DEPTH = 8
_LIBRARIES = tuple({sysconfig.get_path(each) for each in ("stdlib", "platstdlib", "purelib", "platlib")})
# A number this large is a time or an id, and not a counter.
_MIN_TIMESTAMP = 10**9
# The other HTTP methods are idempotent by definition.
_REQUEST = re.compile(rb"(POST|PATCH) ([^ ?]*)\S* HTTP/")
_KEY_HEADER = re.compile(rb"idempotency[-_]?key: *(\S+)", re.IGNORECASE)

_active_counters: list["EffectCounter"] = []


def reachable(roots: Iterable[tuple[str, object]]) -> Iterator[tuple[str, Any]]:
    """Yields the user's objects that can be reached from `roots` by references, nearest first.

    Each object comes with an expression that names it, such as `ctx.deps.orders`.
    """
    seen: dict[int, object] = {}
    pending = deque((name, root, 0) for name, root in roots)
    while pending and len(seen) < _MAX_OBJECTS:
        name, value, depth = pending.popleft()
        if type(value) in (int, float):
            yield name, value
        elif depth < _MAX_DEPTH and id(value) not in seen:
            seen[id(value)] = value
            yield name, value
            pending += ((inner, each, depth + 1) for inner, each in _parts_of(name, value))


def _parts_of(name: str, value: Any) -> list[tuple[str, object]]:
    """Returns the named objects that the user's code can reach directly from a value.

    The objects of libraries are not opened, since their caches and counters would look like effects.
    """
    kind = type(value)
    if issubclass(kind, dict):
        items = islice(list(dict.items(value)), _MAX_OBJECTS)
        return [(f"{name}[{key!r}]", each) for key, each in items if type(key) in (str, int)]
    if kind is partial:
        return [(name, each) for each in (value.func, *value.args, *value.keywords.values())]
    if kind is MethodType:
        return [(name, value.__func__), (type(value.__self__).__name__, value.__self__)]
    if kind is FunctionType:
        return _variables(value)
    is_namespace = issubclass(kind, type | ModuleType)
    if kind is not SimpleNamespace and not _is_user_code(value if is_namespace else kind):
        return []
    fields = dict(getattr(value, "__dict__", {}))
    slots = (each for each in vars(kind).values() if inspect.ismemberdescriptor(each) and not is_namespace)
    fields |= {each.__name__: getattr(value, each.__name__, None) for each in slots}
    own = [(f"{name}.{field}", each) for field, each in fields.items() if not str(field).startswith("__")]
    return own if is_namespace else [*own, (kind.__name__, kind)]


def _variables(function: Any) -> list[tuple[str, object]]:
    """Returns the closure variables and the globals that a user's function refers to."""
    found = [("", function.__wrapped__)] if "__wrapped__" in vars(function) else []
    if not _is_user_code(function):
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


def _is_user_code(thing: Any) -> bool:
    """Returns whether a module, class or function is the user's own, and not a library's."""
    name = str(thing.__name__ if inspect.ismodule(thing) else thing.__module__)
    if name.partition(".")[0] in ("orchestrator", *sys.builtin_module_names):
        return False
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return not is_library_file(str(file))


def is_library_file(path: str) -> bool:
    """Returns whether a file belongs to the standard library or to an installed package."""
    return path.startswith(_LIBRARIES)


class EffectCounter:
    """An `EffectCounter` counts the side effects of one test run of a saga, such as HTTP requests.

    `effects` maps a description of each effect to its count. `roots` are the user's functions and
    dependencies, each with a name. The data that they refer to is watched for changes.
    """

    def __init__(self, roots: Iterable[tuple[str, object]], keys: set[str]) -> None:
        self.effects = defaultdict[str, float](int)
        # An effect that carries one of these idempotency keys is safe to repeat, so it is not counted.
        self._keys = keys
        self._roots = list(roots)
        self._requests: list[tuple[str, bytearray]] = []
        self._latest: dict[object, bytearray] = {}

    @contextmanager
    def counting(self) -> Iterator[None]:
        """Counts the effects that happen inside the `with` block."""
        _install_audit_hook()
        before = self._sizes()
        _active_counters.append(self)
        try:
            yield
        finally:
            _active_counters.remove(self)
        grown = ((what, size - before.get(what, 0)) for what, size in self._sizes().items())
        for what, count in (*grown, *self._sent()):
            self.effects[without_ids(what)] += count

    def record_send(self, event: str, connection: Any, data: Any) -> None:
        """Records data that `http.client` or `smtplib` is sending, as reported by the audit hook."""
        if event == "smtplib.send":
            if data in (b"data\r\n", b"DATA\r\n"):
                self._requests.append(("the number of mails sent", bytearray()))
        elif not isinstance(data, bytes):
            return
        elif request := _REQUEST.match(data):
            method, path = (each.decode("latin-1") for each in request.groups())
            self._latest[connection] = sent = bytearray(data)
            self._requests.append((f"the number of {method} requests to {path}", sent))
        elif connection in self._latest:
            self._latest.pop(connection).extend(data)

    def _sent(self) -> list[tuple[str, float]]:
        distinct = {
            (what, header[1] if (header := _KEY_HEADER.search(bytes(data))) else number)
            for number, (what, data) in enumerate(self._requests)
            if not any(key.encode() in data for key in self._keys)
        }
        return [(what, 1) for what, _ in distinct]

    def _sizes(self) -> dict[str, float]:
        sizes: dict[str, float] = {}
        for name, value in reachable(self._roots):
            if type(value) in (int, float) and abs(value) < _MIN_TIMESTAMP:
                sizes.setdefault(f"the change in `{name}`", value)
            elif issubclass(type(value), list | deque | set | dict):
                sizes.setdefault(f"the growth of `{name}`", self._length(value))
        return sizes

    def _length(self, items: Any) -> int:
        if isinstance(items, set | dict) or not self._keys:
            return len(items)
        return len(items) - sum(map(self._has_key, list(items)[-_MAX_OBJECTS:]))

    def _has_key(self, value: object, depth: int = 0) -> bool:
        if type(value) is str:
            return any(key in value for key in self._keys)
        parts = enumerate(value) if type(value) in (tuple, list) else _parts_of("", value)  # type: ignore[arg-type]
        return depth < 3 and any(self._has_key(each, depth + 1) for _, each in parts)


@cache
def _install_audit_hook() -> None:
    """Installs the Python audit hook that sees HTTP requests and emails being sent.

    All tests share one hook, because an audit hook cannot be removed.
    """

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if _active_counters and event in ("http.client.send", "smtplib.send"):
            _active_counters[-1].record_send(event, *arguments)

    sys.addaudithook(hook)
