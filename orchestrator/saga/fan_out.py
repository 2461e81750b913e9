"""This module reads the items that a step fans out over (`each=`), and groups them into pages to store."""

from collections.abc import AsyncIterable, Iterable, Sized
from itertools import islice
from types import GenericAlias
from typing import Any

from pydantic_core import to_json

from orchestrator.errors import InvalidInput, LimitExceeded, OrchestratorError
from orchestrator.limits import MAX_ITEMS, MAX_ITEMS_BYTES
from orchestrator.saga.codec import ANY_JSON, codec_of
from orchestrator.saga.compiler import Program

# Each page is stored as one event. The size of the last page decides how many items make about this many
# bytes.
_PAGE_BYTES = 256 * 1024
_MAX_PAGE_ITEMS = 10_000


class Pages:
    """This class encodes the items of a fan-out step as JSON, in pages that are each stored as one event.

    It reads the items lazily, because the iterable may never end. If the items have no declared type, but are
    of a class that the saga uses elsewhere, `model` is set to the name of that class.
    """

    def __init__(self, step: str, program: Program, max_bytes: int) -> None:
        self.pages: list[list[Any]] = []
        self.count = 0
        self.model: str | None = None
        self._what = f"each= of step {step!r}"
        self._program = program
        self._codec = program.items[step]
        self._max_bytes = max_bytes
        self._bytes = 0
        self._page_items = 1

    def read(self, items: object) -> None:
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise InvalidInput(
                f"{self._what} must give a list or another iterable, not {type(items).__name__}."
            )
        if isinstance(items, Sized) and not isinstance(items, range) and len(items) > MAX_ITEMS:
            raise self._too_many()
        rest = iter(items)
        while page := list(islice(rest, self._page_items)):
            self._add(page)

    async def aread(self, items: AsyncIterable[Any]) -> None:
        page = []
        async for item in items:
            page.append(item)
            if len(page) >= self._page_items:
                self._add(page)
                page = []
        if page:
            self._add(page)

    def _add(self, page: list[Any]) -> None:
        if self.count + len(page) > MAX_ITEMS:
            raise self._too_many()
        kind = type(page[0])
        if not self.count and self._codec is ANY_JSON and self._program.model(kind.__name__) is kind:
            self._codec, self.model = codec_of(kind, self._what), kind.__name__
        try:
            # If the whole page is within the limits on one value, so is each item.
            stored = codec_of(GenericAlias(list, self._codec.annotation), self._what).encode(
                page, self._what, self._max_bytes
            )
        except OrchestratorError:
            stored = [self._encode(item, index) for index, item in enumerate(page, self.count)]
        size = len(to_json(stored))
        self.count, self._bytes = self.count + len(page), self._bytes + size
        if self._bytes > MAX_ITEMS_BYTES:
            raise LimitExceeded(
                f"{self._what} gave more than {MAX_ITEMS_BYTES:,} bytes of items, which is the limit. "
                "Give references to them instead."
            )
        self.pages += [stored] if size <= max(self._max_bytes, _PAGE_BYTES) else [[each] for each in stored]
        fitting = len(page) * min(_PAGE_BYTES, self._max_bytes // 2) // size
        self._page_items = max(min(fitting, len(page) * 64, _MAX_PAGE_ITEMS), 1)

    def _encode(self, item: Any, index: int) -> Any:
        try:
            return self._codec.encode(item, f"Item {index} of {self._what}", self._max_bytes)
        except InvalidInput as error:
            if self._codec is not ANY_JSON:
                raise
            raise InvalidInput(
                f"{error} For items of a type, give each= a function annotated as in `-> list[Item]`."
            ) from error

    def _too_many(self) -> LimitExceeded:
        return LimitExceeded(
            f"{self._what} gave more than {MAX_ITEMS:,} items, which is the limit. Does it end?"
        )
