from contextlib import contextmanager

import dramatiq
import pytest


@pytest.fixture
def backend():
    return "postgres"


@pytest.fixture(params=["redis", "rabbitmq"])
def server(request):
    """An empty broker."""
    server = request.getfixturevalue(request.param)
    server.wipe("default", "orchestrator.default", "orchestrator.gpu")
    return server


@pytest.fixture
def hosted(monkeypatch):
    """Dramatiq's own worker, in this process."""
    monkeypatch.setattr("dramatiq.worker.CONSUMER_RESTART_DELAY_SECS", 0.1)

    @contextmanager
    def host(broker, **options):
        worker = dramatiq.Worker(broker, worker_timeout=50, **options)
        worker.start()
        try:
            yield worker
        finally:
            worker.stop()
            broker.close()

    return host
