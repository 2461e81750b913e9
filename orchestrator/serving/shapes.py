"""Lists and mappings in a request, whose check stops at the first wrong item.

Otherwise each of a million wrong items would cost an error, of a hundred times its size.
"""

from typing import Annotated, TypeVar

from pydantic import Field

T = TypeVar("T")

Items = Annotated[list[T], Field(fail_fast=True)]
ByName = Annotated[dict[str, T], Field(fail_fast=True)]
