"""This module defines `stub`, which replaces a step's function during a test."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from orchestrator.errors import DefinitionError, short_repr
from orchestrator.saga import user_functions
from orchestrator.saga.called_step import CalledStep
from orchestrator.saga.step import Step


@contextmanager
def stub(step: Step[Any], fn: Callable[..., Any]) -> Iterator[None]:
    """Makes the workers of this process run `fn` in place of the step's function, during a `with` block.

    `fn` takes the same arguments, and may be sync or async whichever the step is. The step keeps its options,
    its result's type and its compensation.
    """
    if not isinstance(step, Step) or (function := step._do) is None:
        raise DefinitionError(f"stub takes a step that has a function, not {short_repr(step)}.")
    _require_fit(step, fn, f"The stub of step {step.name!r}")
    before = function.call, function.is_async

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    async def acall(*args: Any, **kwargs: Any) -> Any:
        return await fn(*args, **kwargs)

    # The step's annotations may not have been evaluated yet, and that needs the names of its own module.
    is_async = user_functions.is_async(fn)
    function.call, function.is_async = wraps(function.call)(acall if is_async else call), is_async
    try:
        yield
    finally:
        function.call, function.is_async = before


def _require_fit(step: Step[Any], fn: Callable[..., Any], what: str) -> None:
    """Raises `DefinitionError` unless `fn` can be called as the step's own function is."""
    if not isinstance(step, CalledStep):
        user_functions.annotations(fn, ("ctx",), what)
    elif not step._parameters.are_passed_to(fn, ("ctx",), what) and step._parameters.names:
        names = ", ".join(["ctx", *step._parameters.names])
        raise DefinitionError(f"{what} is called as fn({names}), but takes only ctx.")
    user_functions.refuse_generator(fn, what)
