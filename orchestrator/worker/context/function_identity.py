"""Tells apart a step's tasks, and the functions that it gives to `facts.update`, where their order cannot.

MERGED: Reads what a function says from its bytecode, in terms that are the same on every version of Python.

A digest of this is stored, and a run that waits may go on under a newer Python than it began with.
"""

import asyncio
import dis
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from decimal import Decimal
from enum import Enum
from functools import lru_cache, partial
from inspect import CO_OPTIMIZED
from itertools import dropwhile, pairwise
from types import CodeType, FunctionType
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from orchestrator.rules.derived_keys import digest

# These hold a literal themselves. In Python 3.14, the second loads only built-in names.
_SMALL_CONSTANTS = ["LOAD_SMALL_INT"] + (["LOAD_COMMON_CONSTANT"] if sys.version_info >= (3, 15) else [])
_STORES = "STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR"
# From Python 3.12 on, these are part of the function around them.
_COMPREHENSIONS = re.compile(r"<(list|set|dict)comp>\.")


def name_of(code: CodeType) -> str:
    return _COMPREHENSIONS.sub("", code.co_qualname)


@lru_cache(maxsize=1024)
def outline_of(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Gives its names, operators, numbers and subscripts in the order of the source, and its sorted strings.

    Only some versions load the keys of a dictionary where they are written, so strings have no order.
    """
    words: dict[tuple[int, int, str], None] = {}
    strings: set[str] = set()
    for before, step, constant in _steps(code):
        strings.update(each for each in _flat(constant) if isinstance(each, str))
        said = [repr(each) for each in _flat(constant) if isinstance(each, int | float)]
        if step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]"):
            said = [repr(before)] if isinstance(before, str) else []
        elif step.opname == "BINARY_OP":
            said = [step.argrepr]
        elif step.opcode in dis.hasname or step.opname == "COMPARE_OP":
            said = [step.argval]
        at = step.positions or dis.Positions()
        words |= dict.fromkeys((at.end_lineno or 0, at.end_col_offset or 0, word) for word in said)
    said = [word for *_, word in sorted(words, key=lambda each: each[:2])]
    # Python 3.14 writes out the loops of these two, with results that the source does not have.
    if {"any", "all"} & {*said}:
        said = [word for word in said if word not in ("True", "False")]
    return tuple(said), tuple(sorted(strings))


def stores(code: CodeType) -> bool:
    """Says whether it assigns to an item, an attribute, or a variable of a function around it."""
    return any(
        step.opname in _STORES or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for step in dis.get_instructions(code)
    )


def _steps(code: CodeType) -> Iterator[tuple[Any, dis.Instruction, Any]]:
    """Gives each instruction between the constant before it and its own, also of the functions within."""
    steps = [(each, _constant(each, code)) for each in dis.get_instructions(code)]
    if code.co_name == "__annotate__":
        # Python 3.14 moves annotations into a function, which first refuses the formats that it lacks.
        steps = list(dropwhile(lambda each: each[0].opname != "RAISE_VARARGS", steps))
    for (_, before), (step, constant) in pairwise(steps):
        yield before, step, constant
        # Each version adds names of its own to the body of a class.
        if isinstance(constant, CodeType) and constant.co_flags & CO_OPTIMIZED:
            yield from _steps(constant)


def _constant(step: dis.Instruction, code: CodeType) -> Any:
    if step.opcode in dis.hasconst:
        return code.co_consts[step.arg or 0]
    return step.argval if step.opname in _SMALL_CONSTANTS else None


def _flat(constant: Any) -> Iterator[Any]:
    if isinstance(constant, slice):
        constant = constant.start, constant.stop, constant.step
    if isinstance(constant, frozenset):
        constant = tuple(sorted(constant, key=repr))
    if isinstance(constant, tuple):
        for each in constant:
            yield from _flat(each)
    else:
        yield constant


_STEADY = str, int, Decimal, UUID, Enum
# Shared lists can make a small value endless.
_MAX_PARTS = 100_000


def code_of(fn: object) -> str:
    """What it says, wherever in its file that is."""
    code = getattr(getattr(fn, "func", fn), "__code__", None)
    return digest(name_of(code), outline_of(code)) if code else digest(type(fn).__qualname__)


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
    if isinstance(fn, FunctionType) and not stores(fn.__code__):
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
