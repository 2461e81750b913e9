"""This module has the list and mapping types for values that arrive over HTTP or MCP.

Their validation stops at the first wrong item. Otherwise each of a million wrong items would produce an
error that is a hundred times the size of the item.
"""

from typing import Annotated, TypeVar

from pydantic import Field

T = TypeVar("T")

FailFastList = Annotated[list[T], Field(fail_fast=True)]
FailFastDict = Annotated[dict[str, T], Field(fail_fast=True)]
