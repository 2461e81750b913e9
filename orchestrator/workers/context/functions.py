"""Tells apart a step's tasks, and the functions that it gives to `facts.update`, where their order cannot."""

import asyncio
import dis
import inspect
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

_STORES = "STORE_SUBSCR", "STORE_ATTR", "STORE_DEREF"


def site_of(fn: object) -> str:
    """Where it is written."""
    code = getattr(getattr(fn, "func", fn), "__code__", None)
    return digest(code.co_qualname, code.co_firstlineno) if code else ""


def likeness_of(fn: object) -> str:
    """Its name and the values that it holds, apart from those that may differ in each pass, as times do."""
    return digest(_steady(fn, depth=4))


def label_of(flow: object) -> str:
    """Of a task: its function and arguments. A framework's may be new in each pass."""
    frame = getattr(flow.get_coro(), "cr_frame", None) if isinstance(flow, asyncio.Task) else None
    if frame is None:
        return ""
    names, rest, keywords, values = inspect.getargvalues(frame)
    given = tuple(values.get(name) for name in (*names, rest, keywords) if name)
    return digest(frame.f_code.co_qualname, _steady(given, depth=6))[:12]


def _steady(value: Any, depth: int) -> Any:
    if isinstance(value, str | int | Decimal | UUID | Enum):
        return str(value)
    parts: Any = ()
    if isinstance(value, partial):
        parts = value.func, *value.args, *value.keywords.values()
    elif isinstance(value, FunctionType):
        code, held = value.__code__, list(value.__defaults__ or ())
        # What a function changes, as one that counts its calls does, says nothing of which it is.
        is_pure = not any(each.opname in _STORES for each in dis.get_instructions(code))
        for cell in value.__closure__ or () if is_pure else ():
            # A variable may have no value yet.
            with suppress(ValueError):
                held.append(cell.cell_contents)
        parts = code.co_qualname, *code.co_names, *map(repr, _literals(code.co_consts)), *held
    elif isinstance(value, BaseModel):
        parts = [getattr(value, name) for name in sorted(value.model_fields_set)]
    elif is_dataclass(value):
        parts = [getattr(value, name, None) for name in value.__dataclass_fields__]
    elif isinstance(value, dict | tuple):
        parts = value.values() if isinstance(value, dict) else value
    return [_steady(part, depth - 1) for part in parts] if depth else []


def _literals(constants: tuple[object, ...]) -> list[object]:
    return [each for each in constants if isinstance(each, str | int | float)]
