"""Real servers on loopback ports, and what tests need to talk to them."""

import json
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from urllib.parse import quote

import httpx2
from fastapi import FastAPI

from orchestrator import Saga, StoreError
from orchestrator.app import internal_api
from orchestrator.http import create_app
from orchestrator.http.server import HttpServer, listen
from tests.helpers import PATIENCE_S

TOKEN = "a token for every scope"
MCP_ACCEPT = {"Accept": "application/json, text/event-stream"}
# Loading the certificates takes longer than most tests.
_NO_TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


class Client(httpx2.Client):
    """Its paths are under /api/v1, and `root` is the server's own URL."""

    def __init__(self, root, token=TOKEN):
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        options = {"timeout": PATIENCE_S, "trust_env": False, "verify": _NO_TLS}
        super().__init__(base_url=f"{root}/api/v1", headers=headers, **options)
        self.root = root

    def read(self, path, **query):
        return ok(self.get(path, params=query))

    def send_json(self, path, version=None, /, **body):
        return self.post(path, json=body, headers={} if version is None else {"If-Match": f'"{version}"'})

    def do(self, path, version=None, /, **body):
        return ok(self.send_json(path, version, **body))

    def tool(self, name, /, **arguments):
        """Calls an MCP tool, and gives whether that failed and its text."""
        call = {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "tools/call",
            "params": {"name": name, "arguments": arguments},
        }
        result = ok(self.post(f"{self.root}/mcp", json=call, headers=MCP_ACCEPT))["result"]
        return result.get("isError", False), result["content"][0]["text"]

    def pages(self, path, **query):
        found = [answer := self.get(path, params=query)]
        while "next" in answer.links:
            found.append(answer := self.get(answer.url.join(answer.links["next"]["url"])))
        return list(map(ok, found))

    @contextmanager
    def follow(self, path, headers=None, **query):
        """Gives the frames of a stream, each as a dict of its fields."""
        accept = {"Accept": "text/event-stream"} | (headers or {})
        with self.stream("GET", path, params=query, headers=accept) as answer:
            assert (answer.status_code, answer.headers["content-type"]) == (200, "text/event-stream")
            yield _frames(answer)

    @contextmanager
    def raw(self, line, *headers, receive_buffer=None):
        """A socket on which the head of a request has been sent."""
        with socket.socket() as peer:
            if receive_buffer:
                peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
            peer.settimeout(PATIENCE_S)
            peer.connect((self.base_url.host, self.base_url.port))
            own = f"{line} HTTP/1.1", "Host: localhost", f"Authorization: {self.headers['authorization']}"
            peer.sendall("\r\n".join([*own, *headers, "", ""]).encode())
            yield peer


def _frames(answer):
    rest = b""
    for chunk in answer.iter_bytes():
        *whole, rest = (rest + chunk).split(b"\n\n")
        for frame in whole:
            fields = dict(line.split(": ", 1) for line in frame.decode().split("\n"))
            if "data" in fields:
                yield fields | {"data": json.loads(fields["data"])}


def ok(answer):
    assert answer.is_success, answer.text
    return None if answer.status_code == 204 else answer.json()


def problem(answer, status, code, *phrases):
    assert (answer.status_code, answer.headers.get("content-type")) == (status, "application/problem+json")
    found = answer.json()
    assert (found["status"], found["code"]) == (status, code), found
    for phrase in phrases:
        assert phrase in found["detail"]
    return found


def segment(name):
    return quote(name, safe="") + ("%00" if name in (".", "..") else "")


@contextmanager
def served(app, mount=None, **options):
    """With `mount`, inside a FastAPI application of a user's own."""
    # As the command does. The sampler would otherwise race a test for the schema.
    with suppress(StoreError):
        internal_api.migrate(app)
    outer = api = create_app(app, token=TOKEN, **options)
    if mount:
        outer = FastAPI()
        outer.get("/own")(lambda: "mine")
        outer.mount(mount, api)
    service, ready = api.state.server.service, threading.Event()
    with listen("127.0.0.1", 0) as listener:
        server = HttpServer(outer, service, ready.set)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        assert ready.wait(PATIENCE_S)
        try:
            with Client(f"http://127.0.0.1:{listener.getsockname()[1]}{mount or ''}") as client:
                client.api, client.service = api, service
                yield client
        finally:
            server.stop()
            thread.join(PATIENCE_S)
            service.close()
    assert not thread.is_alive()


def waiters(http):
    return http.service.log_watcher._waiter_count


def command(spawn, *arguments, **options):
    """Starts `orchestrator serve`, and gives the process and what it announces."""
    serve = "-m", "orchestrator", "serve", *arguments, "--port", 0, "--json"
    process = spawn(*serve, stdout=subprocess.PIPE, text=True, **options)
    return process, json.loads(process.stdout.readline())


def for_agents(*steps, name="review"):
    saga = Saga(name)
    for step in steps or ("draft", "check"):
        saga.remote(step, compensate=True)
    return saga
