"""Lets an existing Dramatiq actor stand as a step or a compensation, without a change to it."""

import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, get_origin

from pydantic_core import to_jsonable_python

from orchestrator.errors import HOPELESS, Permanent
from orchestrator.limits import MAX_COUNT
from orchestrator.saga.annotations import signature_of
from orchestrator.saga.context import Context
from orchestrator.saga.retry import Retry, RetryAfter

_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
# An annotation that was left as text.
_CONTEXT = re.compile(r"(orchestrator\.)?Context(\[|$)")
# Dramatiq's defaults. Times are in milliseconds.
_MIN_BACKOFF, _MAX_BACKOFF = 15_000, 7 * 86_400_000
_OF_RETRIES = {
    "max_retries": 20,
    "min_backoff": _MIN_BACKOFF,
    "max_backoff": _MAX_BACKOFF,
    "retry_when": None,
}
_TIME_LIMIT = 600_000


def adapt(fn: Any, options: Any) -> tuple[Any, Any]:
    """An actor becomes a function, and its options go under the given ones. Anything else is left alone."""
    # Whoever has an actor has imported Dramatiq, so nobody else pays for that.
    dramatiq = sys.modules.get("dramatiq")
    if dramatiq is None or not isinstance(fn, dramatiq.Actor):
        return fn, options
    settings = _settings_of(fn, dramatiq.middleware)
    merged = {"queue": fn.queue_name, **options, "retry": _retry_of(settings, options.get("retry"))}
    if math.isfinite(settings.get("time_limit") or math.inf):
        merged.setdefault("timeout", settings["time_limit"] / 1000)
    return _function_of(fn, settings), merged


def _settings_of(actor: Any, middleware: Any) -> dict[str, Any]:
    """The actor's options, over those of its broker's middleware that are not Dramatiq's defaults."""
    # Without the middleware, Dramatiq retries nothing.
    retries: dict[str, Any] = {"max_retries": 0}
    limit = {}
    for each in actor.broker.middleware:
        if isinstance(each, middleware.Retries):
            retries = {
                key: getattr(each, key) for key, usual in _OF_RETRIES.items() if getattr(each, key) != usual
            }
        elif isinstance(each, middleware.TimeLimit) and each.time_limit != _TIME_LIMIT:
            limit = {"time_limit": each.time_limit}
    return {**retries, **limit, **actor.options}


def _retry_of(settings: dict[str, Any], own: Any) -> Any:
    """The arguments of the step's `own` Retry, over Dramatiq's settings."""
    if not isinstance(own, Retry | None):
        # It is refused as any step's would be.
        return own
    arguments: dict[str, Any] = {}
    if settings.get("retry_when") or "max_retries" in settings:
        # `retry_when` takes the place of `max_retries`, and None means without end.
        most = None if settings.get("retry_when") else settings["max_retries"]
        arguments["max_attempts"] = MAX_COUNT if most is None else min(max(most, 0) + 1, MAX_COUNT)
        longest = settings.get("max_backoff") or _MAX_BACKOFF
        first = min(settings.get("min_backoff") or _MIN_BACKOFF, longest)
        arguments |= {"initial_delay": first / 1000, "max_delay": longest / 1000}
    if own is not None:
        if "max_delay" in own._given:
            # The actor's first delay may be longer, and would raise that limit.
            arguments.pop("initial_delay", None)
        arguments |= {key: getattr(own, key) for key in own._given}
    return Retry(**arguments) if arguments else None


def _function_of(actor: Any, settings: dict[str, Any]) -> Callable[..., Any]:
    """`fn(ctx)` or `fn(ctx, result)`, which calls the actor's function here. No message is sent."""
    # Dramatiq wraps a coroutine function for a loop of its own, which a built-in worker does not have.
    is_async = getattr(getattr(actor.fn, "__code__", None), "co_qualname", "").startswith("async_to_sync.")
    fn = actor.fn.__wrapped__ if is_async else actor.fn
    signature = signature_of(fn)
    takes_context = _takes_context(signature)

    def invoke(*given: Any) -> Any:
        args, kwargs = (given, {}) if takes_context else _arguments(actor.actor_name, fn, signature, *given)
        return fn(*args, **kwargs)

    def call(*given: Any) -> Any:
        with _judged(settings, given[0]):
            return invoke(*given)

    async def acall(*given: Any) -> Any:
        with _judged(settings, given[0]):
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
    hint = getattr(first.annotation, "__forward_arg__", first.annotation)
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
def _judged(settings: dict[str, Any], ctx: Any) -> Iterator[None]:
    """What the actor `throws`, or its `retry_when` turns down, is not retried by Dramatiq, nor here."""
    expected, retry_when = settings.get("throws") or (), settings.get("retry_when")
    retries = _retries_so_far(ctx, retry_when) if retry_when else 0
    try:
        yield
    except expected as error:
        raise Permanent(f"{type(error).__name__}: {error}") from error
    except (Permanent, RetryAfter):
        raise
    except Exception as error:
        if retry_when:
            _ask(retry_when, retries, error)
        raise


def _retries_so_far(ctx: Any, retry_when: Callable[[int, BaseException], bool]) -> int:
    """It raises if the attempt before this one timed out, and `retry_when` turns that down.

    A timeout is recorded from outside the attempt, so this is the first chance to ask.
    """
    if ctx.attempt == 1:
        return 0
    task = ctx._grant.task
    retries: int = ctx.attempt - 1 - task.forgiven
    # An error that the actor raised has a traceback.
    if retries > 0 and task.error and task.error.type == "TimeoutError" and task.error.traceback is None:
        error = TimeoutError(task.error.message)
        if not _ask(retry_when, retries - 1, error, sys.modules["dramatiq"].middleware.TimeLimitExceeded()):
            raise error
    return retries


def _ask(
    retry_when: Callable[[int, BaseException], bool],
    retries: int,
    error: Exception,
    shown: BaseException | None = None,
) -> bool:
    """Whether to retry. If not, the error is marked as the last. `shown` is Dramatiq's own form of it."""
    try:
        is_retried = bool(retry_when(retries, shown or error))
    except Exception as fault:
        # Dramatiq does not retry then either.
        error.add_note(f"It was not retried, because retry_when raised {fault!r}.")
        is_retried = False
    if not is_retried:
        _mark_as_last(error)
    return is_retried


def _mark_as_last(error: BaseException) -> None:
    """Unlike `Permanent`, this does not say that the attempt had no effect."""
    setattr(error, HOPELESS, True)
    for inner in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        _mark_as_last(inner)
