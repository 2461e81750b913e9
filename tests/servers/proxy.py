import socket
import struct
import threading
from contextlib import suppress

from tests.servers.base import HOST
from tests.servers.tls import terminate

_SSL_REQUEST = struct.pack("!ii", 8, 80877103)


class Proxy:
    """Stands between clients and PostgreSQL, and can cut a connection at a message or at a commit."""

    def __init__(self, server):
        self._server = server
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self.cuts = 0
        self._plan = None
        self._messages_left = -1
        self._held = []
        self._sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def reroute(self, url):
        return url.replace(f":{self._server.port}/", f":{self.port}/")

    def cut_next_commit(self, how, containing=b""):
        """The commit is "done" and its answer lost, is "dropped" on its way, or is "held" until `release`."""
        self._plan = how, containing

    def cut_after(self, messages):
        """Passes on that many messages from clients, and cuts the connection that sends the next."""
        self._messages_left = messages

    def release(self):
        for upstream, data in self._held:
            upstream.sendall(data)

    def close(self):
        for each in (self._listener, *self._sockets):
            _shut(each)
            each.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                upstream = socket.create_connection((HOST, self._server.port))
                self._sockets += client, upstream
                threading.Thread(target=self._serve, args=(client, upstream), daemon=True).start()

    def _serve(self, client, upstream):
        try:
            if self._server.tls and client.recv(8, socket.MSG_PEEK | socket.MSG_WAITALL) == _SSL_REQUEST:
                upstream.sendall(client.recv(8))
                client.sendall(upstream.recv(1))
                client, upstream = terminate(client, upstream, self._server.folder / "data")
        except OSError:
            _shut(client)
            _shut(upstream)
            return
        threading.Thread(target=self._back, args=(client, upstream), daemon=True).start()
        self._forward(client, upstream)

    def _forward(self, client, upstream):
        """A prepared statement is sent by its name, so we learn which name is the commit's."""
        commit, transaction = b"COMMIT\0", b""
        with suppress(OSError):
            while data := client.recv(1 << 20):
                self._messages_left -= 1
                if self._messages_left == -1:
                    self.cuts += 1
                    _shut(client)
                    break
                if (end := data.find(b"\0COMMIT\0")) > 0:
                    commit = data[data.rindex(b"orchestrator_", 0, end) : end + 1]
                transaction += data
                if commit in data:
                    plan, seen, transaction = self._plan, transaction, b""
                    if plan and (b"Task" in seen or b"Checkpointed" in seen) and plan[1] in seen:
                        return self._cut(client, upstream, data)
                upstream.sendall(data)
        return _shut(upstream)

    def _cut(self, client, upstream, data):
        (how, _), self._plan = self._plan, None
        self.cuts += 1
        _shut(client)
        if how == "done":
            upstream.sendall(data)
        elif how == "held":
            self._held.append((upstream, data))
        else:
            _shut(upstream)

    def _back(self, client, upstream):
        with suppress(OSError):
            while data := upstream.recv(1 << 20):
                client.sendall(data)
        _shut(client)


def _shut(each):
    with suppress(OSError):
        each.shutdown(socket.SHUT_RDWR)
