"""This module has the base classes of the objects that stand in for an agent's models and functions."""

import inspect
from collections.abc import Awaitable, Callable
from copy import deepcopy
from functools import partial
from typing import Any

from orchestrator.integrations.openai_agents.agent_runs import current_run


class Wrapper:
    """A `Wrapper` has the attributes of the object that it wraps, and passes `isinstance` as that does."""

    def __init__(self, wrapped: Any) -> None:
        self.__wrapped__ = wrapped

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        # A copy that is being made has no attributes yet.
        if name == "__wrapped__":
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__wrapped__" or hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self.__wrapped__, name, value)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return deepcopy(self.__wrapped__, memo)


class FunctionWrapper(Wrapper):
    """A `FunctionWrapper` calls `instead(run, function, *args)` in a recorded run, and else the function."""

    _instead: Any = None

    def __init__(self, wrapped: Any, instead: Callable[..., Awaitable[Any]]) -> None:
        super().__init__(wrapped)
        self._instead = instead

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # In a recorded run, the SDK must not take a path that is only for its own kinds of function.
        return FunctionWrapper if current_run() else type(self.__wrapped__)

    def __call__(self, *args: Any) -> Any:
        run = current_run()
        return self.__wrapped__(*args) if run is None else self._instead(run, self.__wrapped__, *args)


def wrap_function(owner: Any, name: str, instead: Callable[..., Awaitable[Any]]) -> None:
    """Wraps the function in a field, unless it has been wrapped. `instead` also gets the `owner`, first."""
    if type(function := getattr(owner, name)) is not FunctionWrapper:
        setattr(owner, name, FunctionWrapper(function, partial(instead, owner)))


async def awaited(value: Any) -> Any:
    """Returns the result of a function that may be sync or async, given what the call has returned."""
    return await value if inspect.isawaitable(value) else value
