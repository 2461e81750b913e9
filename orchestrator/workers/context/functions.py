"""Tells apart a step's tasks, and the functions that it gives to `facts.update`, where their order cannot."""

import asyncio
import inspect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from decimal import Decimal
from enum import Enum
from functools import partial
from types import FunctionType
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from orchestrator.rules.keys import digest
from orchestrator.workers.context import bytecode

_STEADY = str, int, Decimal, UUID, Enum
# Shared lists can make a small value endless.
_MAX_PARTS = 100_000


def code_of(fn: object) -> str:
    """What it says, wherever in its file that is."""
    code = getattr(getattr(fn, "func", fn), "__code__", None)
    return (
        digest(bytecode.name_of(code), bytecode.outline_of(code)) if code else digest(type(fn).__qualname__)
    )


def likeness_of(fn: object, flow: object) -> str:
    """Its code and the values that it holds, apart from those that may differ in each pass.

    A captured float may be a time, and a captured container may be shared and filled meanwhile. But a
    container that is all that its task was given is that task's own.
    """
    given = _arguments(flow)
    own = [] if any(isinstance(each, _STEADY) for each in given) else given
    held = [each for each in _captured(fn) if isinstance(each, _STEADY) or any(each is one for one in own)]
    bound = (fn.args, fn.keywords) if isinstance(fn, partial) else getattr(fn, "__defaults__", None)
    return digest(code_of(fn), _plain([held, bound], 5, iter(range(_MAX_PARTS))))


def label_of(flow: object) -> str:
    """Of a task, by its arguments. A framework's may be new in each pass."""
    if not isinstance(flow, asyncio.Task):
        return ""
    return digest(_plain(_arguments(flow), 5, iter(range(_MAX_PARTS))))[:12]


def _arguments(flow: object) -> list[Any]:
    frame = getattr(flow.get_coro(), "cr_frame", None) if isinstance(flow, asyncio.Task) else None
    if frame is None:
        return []
    names, rest, keywords, values = inspect.getargvalues(frame)
    return [values.get(name) for name in (*names, rest, keywords) if name]


def _captured(fn: object) -> Iterator[Any]:
    """What a function changes, as one that counts its calls does, says nothing of which it is."""
    if isinstance(fn, FunctionType) and not bytecode.stores(fn.__code__):
        for cell in fn.__closure__ or ():
            # A variable may have no value yet.
            with suppress(ValueError):
                yield cell.cell_contents


def _plain(value: Any, depth: int, budget: Iterator[int]) -> Any:
    if isinstance(value, (*_STEADY, float)):
        return str(value)
    if not depth:
        return []
    parts: Any = ()
    if isinstance(value, BaseModel):
        parts = [getattr(value, name) for name in sorted(value.model_fields_set)]
    elif is_dataclass(value):
        parts = [getattr(value, name, None) for name in value.__dataclass_fields__]
    elif isinstance(value, dict | list | tuple):
        parts = list(value.values() if isinstance(value, dict) else value)
    return [_plain(part, depth - 1, budget) for part, _ in zip(parts, budget, strict=False)]
