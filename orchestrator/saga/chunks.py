"""This module encodes the chunks of a run's output streams."""

from typing import Any

from orchestrator.errors import LimitExceeded
from orchestrator.limits import MAX_CHUNK_BYTES
from orchestrator.saga.codec import encode_plain_json


def encode_chunk(value: Any, stream: str) -> Any:
    """Returns a chunk as plain JSON, after checking its size."""
    what = f"A chunk of stream {stream!r}"
    try:
        return encode_plain_json(value, what, MAX_CHUNK_BYTES)
    except LimitExceeded as error:
        # No setting raises this limit, although the codec's message would name one.
        raise LimitExceeded(
            f"{what} is past the limit of {MAX_CHUNK_BYTES:,} bytes, or is nested too deeply. Split it."
        ) from error
