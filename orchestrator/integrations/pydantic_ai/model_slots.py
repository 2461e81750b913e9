"""This module lets an agent use a model object that it was not built with, such as a test's or a tenant's.

Pydantic AI passes a model to a recorded call by a registered id, since other engines make the call in another
process. Here the call is made in place, so a model is registered for as long as some agent run is using it.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NoReturn

from pydantic_ai.models import Model
from pydantic_ai.models.function import FunctionModel


def _refuse(*_: object) -> NoReturn:
    raise RuntimeError("The agent run that was given this model has ended.")


# A registration cannot be removed, so this takes the place of a model that is no longer used.
_NO_MODEL = FunctionModel(_refuse)


@dataclass
class _Slot:
    id: str
    users: int = 0


class ModelSlots:
    """`ModelSlots` registers models under ids that it reuses. The ids are never stored."""

    def __init__(self, register: Callable[[str, Model], None]) -> None:
        self._register = register
        # The slots that are in use, by the `id()` of their models.
        self._taken: dict[int, _Slot] = {}
        self._free: list[_Slot] = []
        self._lock = threading.Lock()

    @contextmanager
    def holding(self, model: Model) -> Iterator[None]:
        with self._lock:
            if (slot := self._taken.get(id(model))) is None:
                slot = self._free.pop() if self._free else _Slot(f"model slot {len(self._taken)}")
                self._taken[id(model)] = slot
                self._register(slot.id, model)
            slot.users += 1
        try:
            yield
        finally:
            with self._lock:
                slot.users -= 1
                if not slot.users:
                    self._register(slot.id, _NO_MODEL)
                    self._free.append(self._taken.pop(id(model)))
