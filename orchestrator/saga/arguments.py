"""Tells which fields of a dataclass its caller gave, since a default and an equal argument look alike."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

T = TypeVar("T")


def remembers_arguments(cls: type[T]) -> type[T]:
    """For a dataclass that has the field `_given`, which gets the names of the arguments."""
    init: Callable[..., None] = cls.__init__

    @wraps(init)
    def remembering(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        object.__setattr__(self, "_given", frozenset({*self.__match_args__[: len(args)], *kwargs}))

    cls.__init__ = remembering  # type: ignore[method-assign]
    return cls
