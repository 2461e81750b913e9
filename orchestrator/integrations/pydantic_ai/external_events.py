"""This module implements Pydantic AI's `wait_for_external_event` as a wait for a signal."""

import re
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from pydantic import JsonValue
from pydantic_ai.durable_exec import ExternalEventError, ExternalEventWaiter
from pydantic_core import PydanticSerializationError, to_jsonable_python

from orchestrator.errors import InvalidInput, short_repr
from orchestrator.integrations import recording
from orchestrator.worker.context.context import AttemptContext
from orchestrator.worker.context.control_flow_exceptions import unretryable

if TYPE_CHECKING:
    from orchestrator.app.orchestrator import Orchestrator

# A token is the run's id and then a random key, which also ends the signal's name.
_TOKEN = re.compile(r"(?P<run_id>.+):(?P<key>[0-9a-f]{32})", re.DOTALL)
_SIGNAL_PREFIX = "external event "


@dataclass(frozen=True)
class _Outcome:
    """An `_Outcome` is the payload of the signal that ends a wait."""

    payload: JsonValue = None
    error: str | None = None


class SignalWaiter(ExternalEventWaiter):
    """A `SignalWaiter` hands out a token, and suspends the run until somebody resolves that token."""

    def __init__(self, ctx: AttemptContext) -> None:
        self._ctx = ctx

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        async def draw_key() -> str:
            return secrets.token_hex(16)

        ctx = self._ctx
        # The key is stored first, so that a retry of `ask` hands out the same token.
        key = await recording.arecord(ctx, f"token for {name}", None, draw_key)
        answer: JsonValue = await recording.arecord(
            ctx, f"ask {name}", key, lambda: ask(f"{ctx.run_id}:{key}")
        )
        if answer is not None:
            return answer
        try:
            outcome: _Outcome = await ctx.await_for(_SIGNAL_PREFIX + key, timeout, type=_Outcome)
        except TimeoutError as error:
            raise unretryable(ExternalEventError(f"Nobody answered within {timeout}.")) from error
        if outcome.error is not None:
            raise unretryable(ExternalEventError(outcome.error))
        return outcome.payload


def resolve_external_event(app: "Orchestrator", token: str, payload: object) -> None:
    """Ends the wait that has handed out `token`, from any process. The wait returns `payload` as JSON."""
    try:
        plain = to_jsonable_python(payload)
    except PydanticSerializationError as error:
        raise InvalidInput(f"The payload of an external event cannot be stored as JSON: {error}.") from None
    _send(app, token, {"payload": plain})


def fail_external_event(app: "Orchestrator", token: str, reason: str) -> None:
    """Ends the wait that has handed out `token`, which raises `ExternalEventError(reason)`."""
    _send(app, token, {"error": str(reason)})


def _send(app: "Orchestrator", token: str, outcome: dict[str, Any]) -> None:
    if not isinstance(token, str) or (parts := _TOKEN.fullmatch(token)) is None:
        raise InvalidInput(f"{short_repr(token)} is not a token that an agent's wait has handed out.")
    app.get(parts["run_id"]).signal(_SIGNAL_PREFIX + parts["key"], outcome, id=parts["key"])
