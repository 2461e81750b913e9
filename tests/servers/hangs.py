"""Ways for a server to stop answering while its connections stay open."""

import os
import signal
import socket
import threading
from contextlib import contextmanager, suppress

import psutil

from tests.servers.base import HOST


@contextmanager
def frozen(pids):
    """Stops these processes for the length of the block."""
    assert pids
    try:
        _signal_all(pids, signal.SIGSTOP)
        yield pids
    finally:
        _signal_all(pids, signal.SIGCONT)


def processes_of(server):
    """Gives the ids of all of a server's processes, its first one first."""
    return [server._process.pid, *(child.pid for child in psutil.Process(server._process.pid).children())]


def _signal_all(pids, how):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, how)


class Relay:
    """A proxy that passes bytes on without reading them, and can stop doing so."""

    def __init__(self, server):
        self._server = server
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        # How many times bytes were dropped.
        self.dropped = 0
        self._links = []
        self._is_down = False
        threading.Thread(target=self._accept, daemon=True).start()

    def reroute(self, url):
        return url.replace(f":{self._server.port}", f":{self.port}")

    def silence(self):
        """The connections that are open now pass nothing more, not even their end. New ones work."""
        for _, is_silent in list(self._links):
            is_silent.set()

    @contextmanager
    def down(self):
        """Within the block, new connections are accepted and get no answer either."""
        self._is_down = True
        self.silence()
        try:
            yield
        finally:
            self._is_down = False

    def close(self):
        for each in (self._listener, *(end for ends, _ in self._links for end in ends)):
            _shut(each)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    ends, is_silent = (
                        (client, socket.create_connection((HOST, self._server.port))),
                        threading.Event(),
                    )
                except ConnectionError:
                    client.close()
                    continue
                self._links.append((ends, is_silent))
                if self._is_down:
                    is_silent.set()
                for pair in (ends, ends[::-1]):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pass_on, args=(*pair, is_silent), daemon=True).start()

    def _pass_on(self, source, target, is_silent):
        with suppress(OSError):
            while data := source.recv(1 << 20):
                if is_silent.is_set():
                    self.dropped += 1
                else:
                    target.sendall(data)
        if not is_silent.is_set():
            _shut(target)


def _shut(each):
    with suppress(OSError):
        each.shutdown(socket.SHUT_RDWR)
