"""Gives each piece of user code context variables of its own."""

import decimal
from contextvars import Context


def copy_of(variables: Context) -> Context:
    """Returns a copy, in which `decimal` has its own settings too: those are changed in place."""
    copy = variables.copy()
    copy.run(_copy_decimal_settings)
    return copy


def _copy_decimal_settings() -> None:
    decimal.setcontext(decimal.getcontext().copy())
