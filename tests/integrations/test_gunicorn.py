"""An application that was used before gunicorn forked, and before gevent patched the standard library."""

import ast
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import pytest

from tests.helpers import PATIENCE_S, ROOT, write
from tests.servers.base import HOST

WEB = """
    import os, time
    from sqlalchemy import text
    from orchestrator import Orchestrator, Saga

    saga = Saga("saga")

    @saga.step
    def count(ctx):
        def add(session):
            session.execute(text("CREATE TABLE IF NOT EXISTS counter AS SELECT 0 AS total"))
            total = session.scalar(text("UPDATE counter SET total = total + 1 RETURNING total"))
            # The other requests now wait for this row.
            time.sleep(0.05)
            return total

        ctx.sleep("pause", 0.01)
        return ctx.transaction("add", add)

    app = Orchestrator(os.environ["SHOP_DB"], sagas=[saga])
    app.run(saga).result()

    def wsgi(environ, start_response):
        start_response("200 OK", [])
        return [str(app.run(saga).result()).encode()]
"""


@pytest.mark.skipif(sys.platform == "win32", reason="gunicorn needs fork")
@pytest.mark.parametrize("kind", ["sync", "gthread --threads 4", "gevent"])
@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_preloaded_workers_serve_requests_at_once(request, spawn, database, kind):
    url = "shop.db" if database == "sqlite" else request.getfixturevalue("empty")
    write("web.py", WEB)

    def get(_):
        connection = HTTPConnection(*listener.getsockname(), timeout=PATIENCE_S)
        connection.request("GET", "/")
        return int(connection.getresponse().read())

    with socket.create_server((HOST, 0)) as listener, ThreadPoolExecutor(8) as clients:
        flags = f"--preload -w 2 -k {kind} --timeout 0 --no-control-socket -b fd://{listener.fileno()}"
        env = os.environ | {"SHOP_DB": url}
        spawn("-m", "gunicorn", *flags.split(), "web:wsgi", env=env, pass_fds=[listener.fileno()])

        assert sorted(clients.map(get, range(8))) == list(range(2, 10))


def test_nothing_that_blocks_is_bound_before_gevent_can_replace_it():
    late = {"time": {"sleep"}, "queue": {"Queue", "SimpleQueue"}, "threading": {"Event", "Lock", "local"}}
    early = [
        f"{path.relative_to(ROOT)}: {name.name}"
        for path in ROOT.glob("orchestrator/**/*.py")
        if "testing" not in path.parts[len(ROOT.parts) :]
        for node in ast.parse(path.read_text("utf-8")).body
        if isinstance(node, ast.ImportFrom)
        for name in node.names
        if name.name in late.get(node.module, ())
    ]

    assert early == []
