"""This module implements `ctx.stream`, with which a function sends chunks to the readers of its run."""

from typing import TYPE_CHECKING, Any

from orchestrator.errors import InvalidInput, LeaseLost, LimitExceeded
from orchestrator.limits import check_name
from orchestrator.saga.chunks import encode_chunk
from orchestrator.worker.context.control_flow_exceptions import unretryable, validating

if TYPE_CHECKING:
    from orchestrator.worker.context.calls import StepCalls


class StreamWriter:
    """A `StreamWriter` writes to one output stream of a run. `ctx.stream` returns it."""

    def __init__(self, calls: "StepCalls", name: str) -> None:
        with validating():
            self.name = check_name(name, "A stream's name")
        self._calls, self._buffer = calls, calls.suspension.chunk_buffer()

    def __repr__(self) -> str:
        return f"StreamWriter({self.name!r})"

    def write(self, value: Any) -> None:
        """Adds one chunk to the stream: plain JSON, a model or a dataclass.

        It never blocks, so async code calls it too. The chunk is retracted if its attempt fails, or if the
        checkpoint that writes it does. A function that runs again does not repeat it.
        """
        calls, state = self._calls, self._calls.state
        call = calls.record.current
        if state.has_reported:
            raise LeaseLost(f"Stream {self.name!r} is written with the ctx of an attempt that has ended.")
        if call.in_transaction:
            calls.require_no_transaction(self.name)
        # The function is exiting in order to wait, and a `finally` block will write this again.
        if (state.wait or state.fatal_error) and call.outer is None:
            return
        try:
            self._buffer.add(self.name, call.name, encode_chunk(value, self.name))
        except (InvalidInput, LimitExceeded) as error:
            unretryable(error)
            raise

    async def awrite(self, value: Any) -> None:
        """The async counterpart of `write`."""
        self.write(value)
