"""This module finds a Chat Completions stream whose body has ended before the answer did.

The SDK checks the finish reason only for OpenAI's own address, and does not pass it on. The usage comes last
in a stream, so its absence is the only sign. However, some providers never send it.
"""

from agents import ModelBehaviorError

from orchestrator.saga.retry import RetryAfter

# Whether each model's streams have had usage in this process, by the model's name.
_sends_usage: dict[str, bool] = {}
# The calls that are being made again to find that out.
_repeated: set[tuple[str, str]] = set()


def require_whole(model: str, call: tuple[str, str], *, has_usage: bool) -> None:
    """Raises if a stream that was asked for its usage may have ended early. `call` names the request."""
    is_repeated = call in _repeated
    _repeated.discard(call)
    if has_usage:
        _sends_usage[model] = True
    elif _sends_usage.get(model):
        raise ModelBehaviorError(
            f"The stream of the model {model!r} ended without its usage, so the answer is not whole. If this "
            "provider sends no usage, set ModelSettings(include_usage=False)."
        )
    elif is_repeated:
        _sends_usage[model] = False
    elif model not in _sends_usage:
        _repeated.add(call)
        # The answer may be whole, so this must not use an attempt.
        raise RetryAfter(0)
