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
        signal_all(pids, signal.SIGSTOP)
        yield pids
    finally:
        signal_all(pids, signal.SIGCONT)


def processes_of(server):
    """Gives the ids of all of a server's processes, its first one first."""
    return [server._process.pid, *(child.pid for child in psutil.Process(server._process.pid).children())]


def signal_all(pids, how):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, how)


class Relay:
    """A proxy that passes bytes on without reading them, and can stop doing so. `server` may be changed."""

    def __init__(self, server):
        self.server = server
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        # How many times bytes were dropped.
        self.dropped = 0
        self._links = set()
        self._is_down = False
        threading.Thread(target=self._accept, daemon=True).start()

    def reroute(self, url):
        return url.replace(f":{self.server.port}", f":{self.port}")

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

    def cut(self):
        """Ends the connections that are open now, the silent ones too."""
        for ends, _ in list(self._links):
            for each in ends:
                _shut(each)

    def close(self):
        _shut(self._listener)
        self.cut()
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        with client, suppress(OSError), socket.create_connection((HOST, self.server.port)) as upstream:
            self._links.add(link := ((client, upstream), is_silent := threading.Event()))
            if self._is_down:
                is_silent.set()
            back = threading.Thread(target=self._pass_on, args=(upstream, client, is_silent), daemon=True)
            back.start()
            self._pass_on(client, upstream, is_silent)
            back.join()
            self._links.discard(link)

    def _pass_on(self, source, target, is_silent):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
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
