"""Which model the agents use: the one that SWARM_MODEL names, or else Pydantic AI's test model."""

import os
from typing import Any

from pydantic_ai.models import Model
from pydantic_ai.models.test import TestModel


def model(**test_output: Any) -> Model | str:
    """The test model calls each of an agent's tools once, and then gives `test_output`."""
    return os.environ.get("SWARM_MODEL") or TestModel(**test_output)
