"""A real `orchestrator serve`, and a client that takes little of the cores which they share."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import psutil

from orchestrator import Orchestrator


class Served(NamedTuple):
    process: psutil.Popen
    port: int
    token: str


@contextmanager
def served(url: str) -> Iterator[Served]:
    """With a stored token, which the server must look up."""
    with Orchestrator(url) as app:
        token = app.tokens.create(f"bench-{len(app.tokens.list())}", ["read", "work"])
    command = [sys.executable, "-m", "orchestrator", "serve", "--db", url, "--port", "0", "--json"]
    process = psutil.Popen(command, stdout=subprocess.PIPE)
    try:
        yield Served(process, urlsplit(json.loads(process.stdout.readline())["url"]).port, token)
    finally:
        process.terminate()
        process.communicate()


class Client(HTTPConnection):
    def __init__(self, server: Served) -> None:
        super().__init__("127.0.0.1", server.port, timeout=150)
        self._headers = {"Authorization": f"Bearer {server.token}"}

    def ask(self, path: str, body: Any = None, **headers: str) -> None:
        sent = None if body is None else json.dumps(body).encode()
        self.request("GET" if body is None else "POST", path, sent, self._headers | headers)

    def hear(self) -> bytes:
        answer = self.getresponse()
        text = answer.read()
        if answer.status >= 300:
            raise SystemExit(f"The server answered {answer.status}: {text!r}")
        return text

    def call(self, path: str, body: Any = None) -> bytes:
        self.ask(path, body)
        return self.hear()
