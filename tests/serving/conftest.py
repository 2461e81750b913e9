from contextlib import ExitStack

import pytest

from tests.conformance.conftest import _replayed_migration  # noqa: F401
from tests.serving.hosting import served

both = pytest.mark.parametrize("backend", ["sqlite", "postgres"])


@pytest.fixture
def serve(make_app):
    """Serves an application on a free port, and gives a client with every scope."""
    with ExitStack() as stack:
        yield lambda app, **options: stack.enter_context(served(app, **options))


@pytest.fixture
def http(serve, app):
    return serve(app)
