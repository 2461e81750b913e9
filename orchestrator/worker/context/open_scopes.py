"""This module tracks which `ctx.scope` blocks each asyncio task or thread of a function is in."""

import asyncio
from contextvars import ContextVar, Token
from dataclasses import dataclass, field

from orchestrator import current_attempt
from orchestrator.async_wrappers import current_task
from orchestrator.errors import Refused
from orchestrator.worker.context.control_flow_exceptions import unretryable


@dataclass(slots=True, eq=False)
class Block:
    """A `Block` lists the steps that the code in one scope has called, and the children it has started."""

    owner: "OpenScopes"
    # The function's own task or thread has entered it.
    is_main: bool
    calls: list[str] = field(default_factory=list)
    children: list[str] = field(default_factory=list)
    # An exception has left it.
    has_failed: bool = False


# An asyncio task that is created in a block belongs to it too, even after the block has been left.
_entered: ContextVar[tuple[Block, ...]] = ContextVar("scopes", default=())


class OpenScopes:
    """`OpenScopes` holds the blocks that one pass of a function has entered and not left."""

    def __init__(self) -> None:
        self._open: dict[Block, Token[tuple[Block, ...]]] = {}

    def enter(self, *, is_main: bool) -> Block:
        block = Block(self, is_main)
        self._open[block] = _entered.set((*_entered.get(), block))
        return block

    def leave(self, block: Block) -> None:
        _entered.reset(self._open.pop(block))

    def around_caller(self) -> list[Block]:
        """Returns the blocks that the running code is in.

        A thread does not inherit context variables, so it counts as inside the function's own blocks.
        """
        if not (self._open or _entered.get()):
            return []
        # If a step calls `app.run`, that run's attempts inherit the step's context variables.
        own = [each for each in _entered.get() if each.owner is self]
        is_thread = current_attempt.current.get() is None
        return [*(each for each in list(self._open) if each.is_main), *own] if is_thread else own

    def beside_caller(self) -> list[Block]:
        """Returns the open blocks of the function's other tasks and threads."""
        around = self.around_caller()
        return [each for each in list(self._open) if each not in around]

    def refuse_if_failed(self) -> None:
        """Stops a task that a block has left running, since nothing would undo what it did next."""
        if any(each.has_failed for each in self.around_caller()):
            message = "The scope in which this task began has been undone."
            raise asyncio.CancelledError(message) if current_task() else unretryable(Refused(message))
