"""This module lets an existing Dramatiq actor serve as a step or a compensation, with no change to it."""

import inspect
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, get_origin

from pydantic_core import to_jsonable_python

from orchestrator.errors import NOT_RETRYABLE, Permanent
from orchestrator.limits import MAX_COUNT
from orchestrator.saga.annotations import signature_of
from orchestrator.saga.retry import Retry, RetryAfter

_NAMED_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
# Matches the annotation `Context`, as text or by the class's full name. This layer cannot import the class.
_CONTEXT = re.compile(r"(orchestrator\.(\w+\.)*)?Context(\[|$)")
# Dramatiq's defaults. Times are in milliseconds.
_MIN_BACKOFF, _MAX_BACKOFF = 15_000, 7 * 86_400_000
_RETRIES_DEFAULTS = {
    "max_retries": 20,
    "min_backoff": _MIN_BACKOFF,
    "max_backoff": _MAX_BACKOFF,
    "retry_when": None,
}
_TIME_LIMIT = 600_000


def adapt(fn: Any, options: Any, before_arguments: tuple[str, ...] = ()) -> tuple[Any, Any]:
    """Converts a Dramatiq actor to a step function, and returns that function with the step's options.

    The actor's own options serve as defaults for `options`. Anything that is not an actor is returned
    unchanged, with `options`. For a `@step`, `before_arguments` names what the function gets before the
    call's arguments, and the actor then gets those arguments instead of the run's input.
    """
    # Dramatiq is slow to import, and whoever has an actor has imported it already.
    dramatiq = sys.modules.get("dramatiq")
    if dramatiq is None or not isinstance(fn, dramatiq.Actor):
        return fn, options
    settings = _settings_of(fn, dramatiq.middleware)
    merged = {"queue": fn.queue_name, **options, "retry": _retry_of(settings, options.get("retry"))}
    if math.isfinite(settings.get("time_limit") or math.inf):
        merged.setdefault("timeout", settings["time_limit"] / 1000)
    return _function_of(fn, settings, before_arguments), merged


def _settings_of(actor: Any, middleware: Any) -> dict[str, Any]:
    """Returns the actor's options, plus the broker's retry and time limit settings that are not defaults."""
    # Without the middleware, Dramatiq retries nothing.
    retries: dict[str, Any] = {"max_retries": 0}
    limit = {}
    for each in actor.broker.middleware:
        if isinstance(each, middleware.Retries):
            retries = {
                key: getattr(each, key)
                for key, default in _RETRIES_DEFAULTS.items()
                if getattr(each, key) != default
            }
        elif isinstance(each, middleware.TimeLimit) and each.time_limit != _TIME_LIMIT:
            limit = {"time_limit": each.time_limit}
    return {**retries, **limit, **actor.options}


def _retry_of(settings: dict[str, Any], step_retry: Any) -> Any:
    """Converts Dramatiq's retry settings to a `Retry`. The step's own `step_retry` takes precedence."""
    if not isinstance(step_retry, Retry | None):
        # The step's own validation refuses this value.
        return step_retry
    arguments: dict[str, Any] = {}
    if settings.get("retry_when") or "max_retries" in settings:
        # `retry_when` takes the place of `max_retries`, and None means without end.
        most = None if settings.get("retry_when") else settings["max_retries"]
        arguments["max_attempts"] = MAX_COUNT if most is None else min(max(most, 0) + 1, MAX_COUNT)
        longest = settings.get("max_backoff") or _MAX_BACKOFF
        first = min(settings.get("min_backoff") or _MIN_BACKOFF, longest)
        arguments |= {"initial_delay": first / 1000, "max_delay": longest / 1000}
    if step_retry is not None:
        if "max_delay" in step_retry._given:
            # The actor's first delay may be longer, and would raise that limit.
            arguments.pop("initial_delay", None)
        arguments |= {key: getattr(step_retry, key) for key in step_retry._given}
    return Retry(**arguments) if arguments else None


def _function_of(
    actor: Any, settings: dict[str, Any], before_arguments: tuple[str, ...]
) -> Callable[..., Any]:
    """Returns a step function that calls the actor's function directly, without sending a message."""
    from dramatiq.asyncio import async_to_sync

    # Dramatiq wraps a coroutine function for a loop of its own, which a built-in worker does not have.
    # All its wrappers share one code object, which tells them from a user's own sync decorator.
    is_async = getattr(actor.fn, "__code__", None) is async_to_sync(actor.fn).__code__
    fn = actor.fn.__wrapped__ if is_async else actor.fn
    signature = signature_of(fn)
    takes_context = _takes_context(signature)

    def invoke(*given: Any, **named: Any) -> Any:
        if takes_context:
            return fn(*given, **named)
        if before_arguments:
            return fn(*given[len(before_arguments) :], **named)
        args, kwargs = _arguments(actor.actor_name, fn, signature, *given)
        return fn(*args, **kwargs)

    def call(*given: Any, **named: Any) -> Any:
        with _actor_retry_rules(settings, given[0]):
            return invoke(*given, **named)

    async def acall(*given: Any, **named: Any) -> Any:
        with _actor_retry_rules(settings, given[0]):
            return await invoke(*given, **named)

    adapter: Any = acall if is_async else call
    if before_arguments and not takes_context:
        first = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in before_arguments]
        adapter.__signature__ = signature.replace(parameters=[*first, *signature.parameters.values()])
    elif not takes_context:
        step_signature = inspect.signature(lambda ctx, result=None: None)
        adapter.__signature__ = step_signature.replace(return_annotation=signature.return_annotation)
    adapter.__name__, adapter.__doc__, adapter.__wrapped__ = actor.actor_name, fn.__doc__, fn
    return adapter  # type: ignore[no-any-return]


def _takes_context(signature: inspect.Signature) -> bool:
    """Returns whether a function's first parameter is named `ctx` or is annotated as `Context`."""
    first = next(iter(signature.parameters.values()), None)
    if first is None:
        return False
    hint = getattr(first.annotation, "__forward_arg__", first.annotation)
    if isinstance(kind := get_origin(hint) or hint, type):
        hint = f"{kind.__module__}.{kind.__qualname__}"
    return first.name == "ctx" or bool(_CONTEXT.match(str(hint)))


def _arguments(
    name: str, fn: object, signature: inspect.Signature, ctx: Any, *result: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Builds a Dramatiq actor's arguments from the run's input, or from the item in a fan-out step.

    The values are plain JSON, as in a Dramatiq message. Fields are passed by name where the actor has such
    parameters. Otherwise the whole value is passed.
    """
    value = to_jsonable_python(
        ctx.input if ctx.item is None else ctx.item, by_alias=False, bytes_mode="base64"
    )
    fields = value if isinstance(value, dict) else {}
    parameters = signature.parameters.values()
    named = {each.name for each in parameters if each.kind in _NAMED_KINDS}
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    by_name = {key: item for key, item in fields.items() if takes_all or key in named}
    extra = (
        {"result": to_jsonable_python(result[0], bytes_mode="base64")} if result and "result" in named else {}
    )
    candidates: list[tuple[tuple[Any, ...], dict[str, Any]]] = [((), by_name | extra)]
    if by_name and hasattr(fn, "__wrapped__"):
        # Its decorator may supply arguments of its own.
        return candidates[0]
    if not by_name:
        kinds = [
            each.kind for each in parameters if each.name not in extra and each.kind <= each.VAR_POSITIONAL
        ]
        spreads = isinstance(value, list) and (len(kinds) > 1 or inspect.Parameter.VAR_POSITIONAL in kinds)
        whole = tuple(value) if spreads else (value,), extra
        # For a dict or None, the actor's defaults are tried first. Any other input is meant as an argument.
        candidates = [*candidates, whole] if isinstance(value, dict | None) else [whole, *candidates]
    for args, kwargs in candidates:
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
def _actor_retry_rules(settings: dict[str, Any], ctx: Any) -> Iterator[None]:
    """Applies a Dramatiq actor's options `throws` and `retry_when` to an error that the block raises.

    The error is not retried if `throws` lists it, or if `retry_when` rejects it.
    """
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
            _should_retry(retry_when, retries, error)
        raise


def _retries_so_far(ctx: Any, retry_when: Callable[[int, BaseException], bool]) -> int:
    """Returns how many retries the task has had, for a Dramatiq actor's predicate `retry_when`.

    If the last attempt timed out, this raises unless `retry_when` allows a retry. A timeout is recorded from
    outside its attempt, so the next attempt is the first chance to ask the predicate.
    """
    if ctx.attempt == 1:
        return 0
    task = ctx._state.claim.task
    retries: int = ctx.attempt - 1 - task.uncounted_attempts
    # An error that the actor raised has a traceback.
    if retries > 0 and task.error and task.error.type == "TimeoutError" and task.error.traceback is None:
        error = TimeoutError(task.error.message)
        if not _should_retry(
            retry_when, retries - 1, error, sys.modules["dramatiq"].middleware.TimeLimitExceeded()
        ):
            raise error
    return retries


def _should_retry(
    retry_when: Callable[[int, BaseException], bool],
    retries: int,
    error: Exception,
    dramatiq_error: BaseException | None = None,
) -> bool:
    """Asks a Dramatiq actor's `retry_when` whether to retry, and marks the error as unretryable if not.

    `dramatiq_error` is the exception that Dramatiq itself would have passed, if that differs from `error`.
    """
    try:
        is_retried = bool(retry_when(retries, dramatiq_error or error))
    except Exception as fault:
        # Dramatiq does not retry then either.
        error.add_note(f"It was not retried, because retry_when raised {fault!r}.")
        is_retried = False
    if not is_retried:
        _mark_unretryable(error)
    return is_retried


def _mark_unretryable(error: BaseException) -> None:
    """Marks an error so that its task is not retried.

    Unlike raising `Permanent`, this does not promise that the attempt had no effect.
    """
    setattr(error, NOT_RETRYABLE, True)
    for inner in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        _mark_unretryable(inner)
