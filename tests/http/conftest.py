from contextlib import ExitStack

import pytest

from tests.conformance.conftest import _replayed_migration  # noqa: F401
from tests.http.servers import Client, served
from tests.servers.base import Missing
from tests.servers.fixtures import missing
from tests.servers.nginx import Nginx

both = pytest.mark.parametrize("backend", ["sqlite", "postgres"])


@pytest.fixture
def serve(make_app):
    """Serves an application on a free port, and gives a client with every scope."""
    with ExitStack() as stack:
        yield lambda app, **options: stack.enter_context(served(app, **options))


@pytest.fixture
def http(serve, app):
    return serve(app)


@pytest.fixture
def holder(http, app):
    """Makes a token, and gives a client that has it."""
    with ExitStack() as stack:
        yield lambda name, *scopes, **options: stack.enter_context(
            Client(http.root, app.tokens.create(name, scopes, **options))
        )


@pytest.fixture
def behind_nginx():
    """Puts nginx before a server, and gives its URL there, which has a prefix."""
    with ExitStack() as stack:

        def start(server):
            try:
                proxy = Nginx(server.root)
            except Missing as error:
                missing(str(error))
            return stack.enter_context(proxy)

        yield start
