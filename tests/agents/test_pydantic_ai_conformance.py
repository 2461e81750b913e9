"""Pydantic AI's own suite for durable engines. It declares no exception, so every cell must be supported."""

import pytest
from pydantic_ai.durable_exec import conformance

from tests.agents.pydantic_ai_engine import Engine


@pytest.fixture
def anyio_backend():
    return "asyncio"


class TestSagaDurability(conformance.DurableEngineSuite):
    @pytest.fixture
    def engine(self, tmp_path):
        return Engine(tmp_path)
