"""This module computes hashes that identify a function or an asyncio task each time a step runs again.

Concurrent tasks, and the functions that they give to `facts.update`, cannot be told apart by their order. The
hashes are stored, and a waiting run may resume under a newer Python, so they use only those features of the
bytecode that are the same in every version.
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

from orchestrator.rules.seeds_and_hashes import digest

# These instructions contain their constant. In Python 3.14, the second loads only built-in names.
_SMALL_CONSTANTS = ["LOAD_SMALL_INT"] + (["LOAD_COMMON_CONSTANT"] if sys.version_info >= (3, 15) else [])
_STORES = "STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR"
# From Python 3.12 on, a comprehension is compiled into the function around it.
_COMPREHENSIONS = re.compile(r"<(list|set|dict)comp>\.")
# Captured values of these types are taken to be the same in every pass.
_STABLE_TYPES = str, int, Decimal, UUID, Enum
# This bounds the work on a value, since lists that share their elements can expand without limit.
_MAX_PARTS = 100_000
_MAX_DEPTH = 5


def code_digest(fn: object) -> str:
    """Returns a hash of a function's name and code, which does not depend on its position in the file."""
    code = getattr(getattr(fn, "func", fn), "__code__", None)
    return digest(_qualified_name(code), _outline(code)) if code else digest(type(fn).__qualname__)


def closure_digest(fn: object, flow: object) -> str:
    """Returns a hash of a function's code and of the captured values that stay the same when a step reruns.

    A captured float is left out because it may be a time, and a captured container because it may be shared
    and changing. But a container counts if it is an argument of the asyncio task `flow`, and that task has no
    simpler argument to identify it.
    """
    given = _task_arguments(flow)
    own = [] if any(isinstance(each, _STABLE_TYPES) for each in given) else given
    captured = [
        each
        for each in _captured(fn)
        if isinstance(each, _STABLE_TYPES) or any(each is argument for argument in own)
    ]
    bound = (fn.args, fn.keywords) if isinstance(fn, partial) else getattr(fn, "__defaults__", None)
    return digest(code_digest(fn), _summarize([captured, bound], _MAX_DEPTH, iter(range(_MAX_PARTS))))


def task_digest(flow: object) -> str:
    """Returns a short hash of the arguments of an asyncio task's coroutine, or "" for a thread.

    The hash of a task that a framework creates may differ each time the step runs again.
    """
    if not isinstance(flow, asyncio.Task):
        return ""
    return digest(_summarize(_task_arguments(flow), _MAX_DEPTH, iter(range(_MAX_PARTS))))[:12]


def _task_arguments(flow: object) -> list[Any]:
    frame = getattr(flow.get_coro(), "cr_frame", None) if isinstance(flow, asyncio.Task) else None
    if frame is None:
        return []
    names, rest, keywords, values = inspect.getargvalues(frame)
    return [values.get(name) for name in (*names, rest, keywords) if name]


def _captured(fn: object) -> Iterator[Any]:
    """Yields the values that a function's closure holds, unless the function changes outer state.

    Values that a function changes, such as a count of its calls, do not identify it.
    """
    if isinstance(fn, FunctionType) and not _mutates_outer_state(fn.__code__):
        for cell in fn.__closure__ or ():
            # A variable may have no value yet.
            with suppress(ValueError):
                yield cell.cell_contents


def _summarize(value: Any, depth: int, budget: Iterator[int]) -> Any:
    """Reduces a value to nested lists of strings, within a limit on the depth and on the number of parts."""
    if isinstance(value, (*_STABLE_TYPES, float)):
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
    return [_summarize(part, depth - 1, budget) for part, _ in zip(parts, budget, strict=False)]


def _qualified_name(code: CodeType) -> str:
    return _COMPREHENSIONS.sub("", code.co_qualname)


@lru_cache(maxsize=1024)
def _outline(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the code's names, operators, numbers and subscripts in source order, and its sorted strings.

    The strings are sorted because only some versions of Python load a dict's keys where they are written.
    """
    positioned: dict[tuple[int, int, str], None] = {}
    strings: set[str] = set()
    for before, instruction, constant in _instructions(code):
        strings.update(each for each in _flatten(constant) if isinstance(each, str))
        tokens = [repr(each) for each in _flatten(constant) if isinstance(each, int | float)]
        opname = instruction.opname
        if opname == "BINARY_SUBSCR" or (opname, instruction.argrepr) == ("BINARY_OP", "[]"):
            tokens = [repr(before)] if isinstance(before, str) else []
        elif opname == "BINARY_OP":
            tokens = [instruction.argrepr]
        elif instruction.opcode in dis.hasname or opname == "COMPARE_OP":
            tokens = [instruction.argval]
        at = instruction.positions or dis.Positions()
        positioned |= dict.fromkeys((at.end_lineno or 0, at.end_col_offset or 0, token) for token in tokens)
    tokens = [token for *_, token in sorted(positioned, key=lambda each: each[:2])]
    # Python 3.14 inlines `any` and `all`, which adds constants that the source does not have.
    if {"any", "all"} & {*tokens}:
        tokens = [token for token in tokens if token not in ("True", "False")]
    return tuple(tokens), tuple(sorted(strings))


def _mutates_outer_state(code: CodeType) -> bool:
    """Returns whether the code assigns to an item, an attribute, or a variable of an enclosing function."""
    return any(
        instruction.opname in _STORES
        or (instruction.opname == "STORE_DEREF" and instruction.argval in code.co_freevars)
        for instruction in dis.get_instructions(code)
    )


def _instructions(code: CodeType) -> Iterator[tuple[Any, dis.Instruction, Any]]:
    """Yields each bytecode instruction of `code` and of its inner functions, with the constants nearby.

    Each tuple has the constant that the previous instruction loads, the instruction, and its own constant.
    """
    instructions = [(each, _constant(each, code)) for each in dis.get_instructions(code)]
    if code.co_name == "__annotate__":
        # Python 3.14 moves annotations into a function, which first refuses the formats that it lacks.
        instructions = list(dropwhile(lambda each: each[0].opname != "RAISE_VARARGS", instructions))
    for (_, before), (instruction, constant) in pairwise(instructions):
        yield before, instruction, constant
        # Class bodies are skipped, because each version of Python adds its own names to them.
        if isinstance(constant, CodeType) and constant.co_flags & CO_OPTIMIZED:
            yield from _instructions(constant)


def _constant(instruction: dis.Instruction, code: CodeType) -> Any:
    if instruction.opcode in dis.hasconst:
        return code.co_consts[instruction.arg or 0]
    return instruction.argval if instruction.opname in _SMALL_CONSTANTS else None


def _flatten(constant: Any) -> Iterator[Any]:
    if isinstance(constant, slice):
        constant = constant.start, constant.stop, constant.step
    if isinstance(constant, frozenset):
        constant = tuple(sorted(constant, key=repr))
    if isinstance(constant, tuple):
        for each in constant:
            yield from _flatten(each)
    else:
        yield constant
