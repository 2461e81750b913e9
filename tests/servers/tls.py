"""Makes a throwaway certificate, and lets a proxy read what a TLS connection carries."""

import ssl
import threading
from contextlib import suppress

from tests.servers.base import HOST, program


def certify(server, folder):
    """Writes `server.crt` and `server.key`, which belong to the user as whom the server runs."""
    command = [program("openssl", "openssl"), "req", "-x509", "-nodes", "-days", 2, "-subj", f"/CN={HOST}"]
    # A handshake with an elliptic curve costs less than one with RSA.
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    command += ["-addext", f"subjectAltName=IP:{HOST}"]
    if server.launch([*command, "-out", folder / "server.crt", "-keyout", folder / "server.key"]).wait():
        raise RuntimeError(server.log())
    (folder / "server.key").chmod(0o600)


def terminate(client, upstream, folder):
    """Shakes hands with both ends, showing the client the server's own certificate from `folder`."""
    as_server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    as_server.load_cert_chain(folder / "server.crt", folder / "server.key")
    as_client = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    as_client.load_verify_locations(folder / "server.crt")
    return Encrypted(client, as_server, server_side=True), Encrypted(
        upstream, as_client, server_hostname=HOST
    )


class Encrypted:
    """Wraps a socket in TLS. Unlike `ssl.SSLSocket`, one thread may read it while another writes."""

    def __init__(self, plain, context, **options):
        self._socket = plain
        self.shutdown = plain.shutdown
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, **options)
        self._lock = threading.Lock()
        while not self._shakes_hands():
            if not self._receive():
                raise ConnectionError("closed during the handshake")

    def recv(self, size):
        """Gives all that has arrived, and nothing once the other end has closed."""
        while True:
            data = b""
            with self._lock, suppress(ssl.SSLWantReadError):
                while len(data) < size and (more := self._tls.read(size - len(data))):
                    data += more
            if data or not self._receive():
                return data

    def sendall(self, data):
        with self._lock:
            self._tls.write(data)
            records = self._outgoing.read()
        self._socket.sendall(records)

    def _shakes_hands(self):
        try:
            self._tls.do_handshake()
        except ssl.SSLWantReadError:
            return False
        finally:
            self._socket.sendall(self._outgoing.read())
        return True

    def _receive(self):
        data = self._socket.recv(1 << 20)
        with self._lock:
            self._incoming.write(data)
        return bool(data)
