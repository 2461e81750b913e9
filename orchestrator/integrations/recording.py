"""This module records a framework's model calls and tool calls in the run that is executing the agent.

Each call is a checkpoint, so a replay of the agent's loop gets the stored result without making the call.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from orchestrator import current_attempt
from orchestrator.errors import InvalidInput
from orchestrator.saga.retry import RetryAfter
from orchestrator.worker.context.context import AttemptContext

# The pause after a provider's 429 that does not say how long to wait.
_DEFAULT_PAUSE_S = 5
# A timeout, a conflict, a request that came too early and a rate limit can pass.
_PASSING_STATUSES = 408, 409, 425, 429
_CHARS_PER_TOKEN = 4
_USAGE_NAMES = "tokens", "input_tokens", "output_tokens", "requests"


def running_context() -> AttemptContext | None:
    """Returns the `ctx` of the workflow or step that is running the caller, or None outside a run."""
    ctx = current_attempt.current.get()
    return ctx if isinstance(ctx, AttemptContext) and not ctx._state.has_reported else None


def record(ctx: AttemptContext, label: str, identity: Any, call: Callable[[], Any]) -> Any:
    """Returns the plain JSON that `call` returns, or that it returned in an earlier pass.

    `label` names the call in the run's history, as in "model support". `identity` is plain JSON that tells
    concurrent calls apart, and must be the same in every pass. Only its hash is stored. Calls with the same
    label and identity are numbered. A replay that leaves out a recorded call escalates before any new call.
    """
    return ctx._checkpoints.checkpoint(_name(ctx, label, identity), call, Any, is_required=True)


async def arecord(ctx: AttemptContext, label: str, identity: Any, call: Callable[[], Awaitable[Any]]) -> Any:
    """The async counterpart of `record`."""
    return await ctx._checkpoints.acheckpoint(_name(ctx, label, identity), call, Any, is_required=True)


def name_of_call(ctx: AttemptContext) -> str:
    """Returns the name under which the recorded call that is running will be stored."""
    return ctx._record.current.name


def retract(ctx: AttemptContext, call_name: str, stream: str) -> None:
    """Retracts the chunks of a stored call, whose answer has turned out to be of no use."""
    ctx._calls.suspension.chunk_buffer().retract(call_name, stream)


def require_budget(ctx: AttemptContext) -> None:
    """Raises `BudgetExceeded` if the run has no tokens or requests left.

    Call it inside the recorded call, just before the model's request.
    """
    if ctx._state.claim.state.has_budget:
        ctx._spending.require_left(_USAGE_NAMES)


async def arequire_budget(ctx: AttemptContext) -> None:
    """The async counterpart of `require_budget`."""
    if ctx._state.claim.state.has_budget:
        await asyncio.to_thread(require_budget, ctx)


def spend_usage(ctx: AttemptContext, input_tokens: int, output_tokens: int) -> None:
    """Spends one model request's usage. Call it inside the recorded call, as soon as the usage is known.

    It does not block. The usage is stored when the recorded call ends, even if that fails. If it takes the
    run past its budget, the recorded call then raises `BudgetExceeded`.
    """
    call, amounts = ctx._record.current, (input_tokens + output_tokens, input_tokens, output_tokens, 1)
    assert call.outer is not None, "usage is spent inside a recorded call"
    earlier = call.usage or {}
    call.usage = {name: earlier.get(name, 0) + each for name, each in zip(_USAGE_NAMES, amounts, strict=True)}


def estimated_tokens(text: str) -> int:
    """Returns about how many tokens a text has, for a provider that reports no usage."""
    return math.ceil(len(text) / _CHARS_PER_TOKEN)


def is_refusal(status: int) -> bool:
    """Returns whether a provider's response with this status means that the same request cannot succeed."""
    return 400 <= status < 500 and status not in _PASSING_STATUSES


def retry_after(headers: Mapping[str, str] | None) -> RetryAfter:
    """Returns the error to raise for a provider's 429 response, which had these headers."""
    found = {name.lower(): value for name, value in (headers or {}).items()}
    with suppress(KeyError, ValueError, InvalidInput):
        return RetryAfter(float(found["retry-after-ms"]) / 1000)
    with suppress(KeyError, InvalidInput):
        return RetryAfter(found["retry-after"])
    return RetryAfter(_DEFAULT_PAUSE_S)


def _name(ctx: AttemptContext, label: str, identity: Any) -> str:
    return ctx._calls.names.by_identity(label, identity)
