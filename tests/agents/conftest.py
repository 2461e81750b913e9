import os
import runpy
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.agents import effects
from tests.helpers import PATIENCE_S, ROOT, write
from tests.servers.model_provider import API_KEY, ModelProvider

NOTHING_IS_SENT_OUT = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


@pytest.fixture(autouse=True)
def provider(monkeypatch):
    """The local model provider. OpenAI's clients use it by default, in child processes too."""
    with closing(ModelProvider()) as server:
        settings = {"OPENAI_BASE_URL": server.url, "OPENAI_API_BASE": server.url, "OPENAI_API_KEY": API_KEY}
        for name, value in {**settings, **NOTHING_IS_SENT_OUT}.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def mcp_command(tmp_path):
    """The command of an MCP server whose tool `forecast(city)` notes each call in `effects()`."""
    return [sys.executable, str(Path(__file__).with_name("mcp_server.py")), str(tmp_path / effects.FILE)]


@pytest.fixture
def program(spawn, url):
    """`program(source)` writes and loads a module that both the test and worker processes run."""
    return lambda source: Program(source, spawn, url)


class Program:
    """`program["name"]` is one of the module's globals. The module can import `tests.agents.effects`."""

    def __init__(self, source, spawn, url):
        self._file, self._spawn, self._url = write("program.py", source), spawn, url
        self._names = runpy.run_path(self._file, run_name="program")

    def __getitem__(self, name):
        return self._names[name]

    def worker(self, *flags):
        """Starts a worker whose leases last a second, so that the next one soon takes over its tasks."""
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        command = ("-m", "orchestrator", "worker", self._file, "--db", self._url, "--lease", 1, *flags)
        return self._spawn(*command, env={**os.environ, "PYTHONPATH": path})

    def kill_a_worker_at(self, hold):
        """Starts a worker, and sends it SIGKILL while it waits for the reply that has this `Hold`."""
        worker = self.worker()
        hold.wait_until_reached()
        worker.kill()
        worker.wait(PATIENCE_S)
        hold.release()

    def finish(self):
        """Runs a new worker until it has no work left."""
        assert self.worker("--until-idle").wait(PATIENCE_S) == 0
