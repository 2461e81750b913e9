import subprocess
import sys

import pytest
from freezegun import freeze_time

from orchestrator import Orchestrator
from tests.helpers import Result


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("ORCHESTRATOR_DB", "ORCHESTRATOR_MAX_VALUE_BYTES", "LOGISTICS_DIR", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def url(tmp_path):
    """An empty database. The conformance suite reaches it only through this."""
    return f"sqlite:///{tmp_path}/orchestrator.db"


@pytest.fixture
def make_app(url):
    """Each application has connections and caches of its own, as another process would."""
    apps = []

    def make(*sagas, **options):
        apps.append(Orchestrator(url, sagas=sagas, **options))
        return apps[-1]

    yield make
    for app in apps:
        app.close()


@pytest.fixture
def app(make_app):
    return make_app()


@pytest.fixture
def clock():
    with freeze_time("2026-03-01 09:00:00") as frozen:
        yield frozen


@pytest.fixture
def cli():
    def run(*arguments, **options):
        command = [sys.executable, "-m", "orchestrator", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, **options)
        return Result(done.returncode, done.stdout, done.stderr)

    return run


@pytest.fixture
def spawn():
    """Starts Python processes, and kills those that are left."""
    processes = []

    def start(*arguments, **options):
        processes.append(subprocess.Popen([sys.executable, *map(str, arguments)], **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()
