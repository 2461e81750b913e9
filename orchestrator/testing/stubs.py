"""This module defines `stub`, which replaces a step's function during a test."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from orchestrator.errors import DefinitionError, short_repr
from orchestrator.saga import user_functions
from orchestrator.saga.step import Step


@contextmanager
def stub(step: Step[Any], fn: Callable[..., Any]) -> Iterator[None]:
    """Makes the workers of this process run `fn` in place of the step's function, during a `with` block.

    `fn` takes the same arguments, and may be sync or async whichever the step is. The step keeps its options,
    its result's type and its compensation.
    """
    if not isinstance(step, Step) or (function := step._do) is None:
        raise DefinitionError(f"stub takes a step that has a function, not {short_repr(step)}.")
    user_functions.annotations(fn, ("ctx",), f"The stub of step {step.name!r}", more=True)
    user_functions.refuse_generator(fn, f"The stub of step {step.name!r}")
    before = function.call, function.is_async
    function.call, function.is_async = fn, user_functions.is_async(fn)
    try:
        yield
    finally:
        function.call, function.is_async = before
