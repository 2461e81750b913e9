"""Pydantic AI's own suite for durable engines. It declares no exception, so every cell must be supported."""

import re
from pathlib import Path

import pytest
from pydantic_ai.durable_exec import conformance

from orchestrator.integrations.pydantic_ai import SagaDurability
from tests.agents.pydantic_ai_engine import Engine
from tests.helpers import ROOT


@pytest.fixture
def anyio_backend():
    return "asyncio"


class TestSagaDurability(conformance.DurableEngineSuite):
    @pytest.fixture
    def engine(self, tmp_path, monkeypatch):
        # A cell whose package is missing then fails, where it would be skipped.
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        return Engine(tmp_path)


def declared_by(engine):
    """Returns the cells that an engine does not simply support. Its package cannot be imported without it."""
    source = (Path(conformance.__file__).with_name(engine) / "_conformance.py").read_text(encoding="utf-8")
    return dict(re.findall(r"'([\w.]+)': Support\(\s*'(\w+)'", source))


def test_the_published_table_is_true():
    page = (ROOT / "docs/agents/pydantic-ai.md").read_text(encoding="utf-8")
    table = page.partition("| Cell | Here | DBOS | Temporal |")[2]
    published = {
        cell: levels.split(" | ") for cell, levels in re.findall(r"(?m)^\| `(.*?)` \| (.*) \|$", table)
    }
    suite, dbos, temporal = TestSagaDurability, declared_by("dbos"), declared_by("temporal")
    # The suite skips this cell for an engine that identifies its steps by the order in which they start.
    dbos[conformance.CONCURRENT_UNITS] = "skipped"
    assert not (suite.support or SagaDurability.engine_spec.steps_identified_by_start_order)
    ours = dict.fromkeys([*suite.cases, *suite.scenarios, conformance.CONCURRENT_UNITS], "supported")
    assert published == {
        cell: [ours.get(cell, "not run"), dbos.get(cell, "supported"), temporal.get(cell, "supported")]
        for cell in {*ours, *dbos, *temporal}
    }
