"""Keeps large results out of the log."""

import logging
from typing import Any

from pydantic_core import from_json, to_json

from orchestrator.errors import StoreError
from orchestrator.events.references import name_in, names_in, reference
from orchestrator.limits import DEFAULT_VALUE_BYTES, INLINE_RESULT_BYTES
from orchestrator.store.database import Database
from orchestrator.store.shelf import Shelf

logger = logging.getLogger("orchestrator")


class Artifacts:
    def __init__(self, database: Database, given: str | None) -> None:
        self.shelf = Shelf(database, "artifacts", given)
        # A server's other machines may not see the default folder, so there it is a last resort.
        self._is_shared = given is not None or not database.has_many_writers
        self._inline_bytes = INLINE_RESULT_BYTES if self._is_shared else DEFAULT_VALUE_BYTES
        self._has_warned = False

    def is_needed(self, result: Any) -> bool:
        if type(result) not in (str, list, dict):
            return False
        return len(to_json(result)) > self._inline_bytes or bool(names_in(result))

    def stow(self, result: Any) -> Any:
        """What to record of a result. Its file is durable by then."""
        if not self.is_needed(result):
            return result
        text = to_json(result)
        try:
            name = self.shelf.put(text)
        except StoreError as error:
            if len(text) > DEFAULT_VALUE_BYTES or names_in(result):
                raise
            logger.warning("A large result goes into the log. %s", error)
            return result
        if not (self._is_shared or self._has_warned):
            self._has_warned = True
            logger.warning(
                "A large result is in %s. If other machines have workers, set artifacts= to a shared folder.",
                self.shelf.home().url,
            )
        return reference(name, len(text))

    def load(self, stored: Any) -> Any:
        """A recorded result as it was given, or the list of a step's items' results."""
        if type(stored) is list:
            return list(map(self._one, stored)) if names_in(stored) else stored
        return self._one(stored)

    def _one(self, stored: Any) -> Any:
        name = name_in(stored)
        return stored if name is None else from_json(self.shelf.get(name))
