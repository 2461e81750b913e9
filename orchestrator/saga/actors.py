"""Lets an existing Dramatiq actor stand as a step or a compensation, without a change to it."""

import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, get_origin

from pydantic_core import to_jsonable_python

from orchestrator.errors import Permanent
from orchestrator.saga.context import Context
from orchestrator.saga.retry import Retry

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
# An annotation that was left as text.
_CONTEXT = re.compile(r"(orchestrator\.)?Context(\[|$)")
# Dramatiq's defaults, in milliseconds.
_MIN_BACKOFF, _MAX_BACKOFF = 15_000, 7 * 86_400_000


def adapt(fn: Any, options: Any) -> tuple[Any, Any]:
    """An actor becomes a function, and its options go under the given ones. Anything else is left alone."""
    # Whoever has an actor has imported Dramatiq, so nobody else pays for that.
    dramatiq = sys.modules.get("dramatiq")
    if dramatiq is None or not isinstance(fn, dramatiq.Actor):
        return fn, options
    return _function_of(fn), _options_of(fn) | options


def _options_of(actor: Any) -> dict[str, Any]:
    """Its queue, and the retries and time limit that it sets itself, as a step's keywords."""
    given, options = actor.options, {"queue": actor.queue_name}
    if given.get("max_retries") is not None:
        first, longest = given.get("min_backoff") or _MIN_BACKOFF, given.get("max_backoff") or _MAX_BACKOFF
        options["retry"] = Retry(given["max_retries"] + 1, min(first, longest) / 1000, longest / 1000)
    if math.isfinite(given.get("time_limit") or math.inf):
        options["timeout"] = given["time_limit"] / 1000
    return options


def _function_of(actor: Any) -> Callable[..., Any]:
    """`fn(ctx)` or `fn(ctx, result)`, which calls the actor's function here. No message is sent."""
    # Dramatiq wraps a coroutine function for a loop of its own, which a built-in worker does not have.
    is_async = getattr(getattr(actor.fn, "__code__", None), "co_qualname", "").startswith("async_to_sync.")
    fn = actor.fn.__wrapped__ if is_async else actor.fn
    signature = inspect.signature(fn)
    takes_context = _takes_context(signature)

    def invoke(*given: Any) -> Any:
        args, kwargs = (given, {}) if takes_context else _arguments(actor.actor_name, fn, signature, *given)
        return fn(*args, **kwargs)

    def call(*given: Any) -> Any:
        with _final(actor):
            return invoke(*given)

    async def acall(*given: Any) -> Any:
        with _final(actor):
            return await invoke(*given)

    adapter: Any = acall if is_async else call
    if not takes_context:
        signature_seen = inspect.signature(lambda ctx, result=None: None)
        adapter.__signature__ = signature_seen.replace(return_annotation=signature.return_annotation)
    adapter.__name__, adapter.__doc__, adapter.__wrapped__ = actor.actor_name, fn.__doc__, fn
    return adapter  # type: ignore[no-any-return]


def _takes_context(signature: inspect.Signature) -> bool:
    first = next(iter(signature.parameters.values()), None)
    if first is None:
        return False
    hint = first.annotation
    return first.name == "ctx" or (get_origin(hint) or hint) is Context or bool(_CONTEXT.match(str(hint)))


def _arguments(
    name: str, fn: object, signature: inspect.Signature, ctx: Any, *result: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Plain JSON, as a message would hold: the fields of the input or item by name, or else all of it."""
    value = to_jsonable_python(
        ctx.input if ctx.item is None else ctx.item, by_alias=False, bytes_mode="base64"
    )
    fields = value if isinstance(value, dict) else {}
    parameters = signature.parameters.values()
    named = {each.name for each in parameters if each.kind in _NAMED}
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    by_name = {key: item for key, item in fields.items() if takes_all or key in named}
    extra = (
        {"result": to_jsonable_python(result[0], bytes_mode="base64")} if result and "result" in named else {}
    )
    ways: list[tuple[tuple[Any, ...], dict[str, Any]]] = [((), by_name | extra)]
    if by_name and hasattr(fn, "__wrapped__"):
        # Its decorator may supply arguments of its own.
        return ways[0]
    if not by_name:
        kinds = [
            each.kind for each in parameters if each.name not in extra and each.kind <= each.VAR_POSITIONAL
        ]
        spreads = isinstance(value, list) and (len(kinds) > 1 or inspect.Parameter.VAR_POSITIONAL in kinds)
        whole = tuple(value) if spreads else (value,), extra
        # An object or nothing leaves defaults alone. Any other input is meant as an argument.
        ways = [*ways, whole] if isinstance(value, dict | None) else [whole, *ways]
    for args, kwargs in ways:
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            problem = error
        else:
            return args, kwargs
    raise Permanent(
        f"Actor {name!r} takes {signature}, which the run's input does not fill: {problem}. "
        "Give the input that field, or call the actor from a step of your own."
    )


@contextmanager
def _final(actor: Any) -> Iterator[None]:
    """What the actor `throws` is not retried by Dramatiq, nor here."""
    expected = actor.options.get("throws") or ()
    try:
        yield
    except expected as error:
        raise Permanent(f"{type(error).__name__}: {error}") from error
