"""A stand-in for a model, on loopback. Its answers are scripted, and every seventh is a 429."""

import itertools
import json
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DEFAULT_PORT = 8200
TURNS = 3


def reply(role: str, messages: list[str]) -> str:
    if role == "manager":
        return "\n".join(f"The {aspect} of {messages[0]}" for aspect in ("costs", "risks", "timing"))
    if role == "agent":
        topic, *notes = messages
        return f"Finding {len(notes) + 1} on {topic.lower()}." if len(notes) < TURNS else "DONE"
    objects = "rumour" in messages[0] and role != "style reviewer"
    return "reject: it rests on a rumour" if objects else "accept: it is sound"


class StandIn(ThreadingHTTPServer):
    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self._calls = itertools.count(1)

    def answer(self, role: str, messages: list[str]) -> str | None:
        """`None` is a refusal for the rate limit."""
        return reply(role, messages) if next(self._calls) % 7 else None


class _Handler(BaseHTTPRequestHandler):
    server: StandIn

    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = self.server.answer(asked["role"], asked["messages"])
        if text is None:
            self.send_response(429)
            self.send_header("Retry-After", "1")
        else:
            self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"text": text}).encode())


if __name__ == "__main__":
    with StandIn(int(sys.argv[1]) if sys.argv[1:] else DEFAULT_PORT) as server, suppress(KeyboardInterrupt):
        server.serve_forever()
