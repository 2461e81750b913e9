"""A weather service over HTTP, and its client. To run one: python -m sagas.weather [PORT]"""

import json
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import date
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

DEFAULT_PORT = 8642
_TIMEOUT_S = 2


class Weather:
    def __init__(self, url: str) -> None:
        self._address = urlsplit(url).netloc

    def forecast(self, day: date) -> str:
        with closing(HTTPConnection(self._address, timeout=_TIMEOUT_S)) as connection:
            connection.request("GET", f"/forecast/{day}")
            answer = connection.getresponse()
            if answer.status != 200:
                raise ConnectionError(f"the weather service answered {answer.status}")
            return str(json.load(answer)["sky"])


class _Forecaster(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        """The forecast is made up, but the same for a day whenever it is asked."""
        body = json.dumps({"sky": "snow" if zlib.crc32(self.path.encode()) % 3 == 0 else "clear"}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


class _Server(ThreadingHTTPServer):
    # Every slot of a worker may call at once.
    request_queue_size = 128


@contextmanager
def serving(port: int = 0) -> Iterator[str]:
    """Gives its URL. It listens on this machine alone."""
    with _Server(("127.0.0.1", port), _Forecaster) as server:
        threading.Thread(target=server.serve_forever, args=(0.2,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


if __name__ == "__main__":
    with serving(int(sys.argv[1]) if sys.argv[1:] else DEFAULT_PORT) as url, suppress(KeyboardInterrupt):
        print(f"Serving forecasts at {url}. Ctrl-C makes an outage.", flush=True)
        threading.Event().wait()
