"""A proxy that delays each direction of a connection, so that a local server seems to be further away."""

import multiprocessing
import select
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import perf_counter

HOST = "127.0.0.1"


@contextmanager
def delayed(port: int, round_trip_s: float) -> Iterator[int]:
    """Gives a port that leads to `port`, and adds `round_trip_s` to each request and its answer together."""
    with socket.create_server((HOST, 0)) as listener:
        process = multiprocessing.Process(target=_serve, args=(listener, port, round_trip_s / 2), daemon=True)
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.kill()
            process.join()


def _serve(listener: socket.socket, port: int, delay_s: float) -> None:
    other_end: dict[socket.socket, socket.socket] = {}
    # What is on its way: when it arrives, where, and the data. No data means that the sender has hung up.
    in_transit: deque[tuple[float, socket.socket, bytes]] = deque()
    while True:
        # Unlike `poll`, `select` can wait for less than a millisecond.
        wait_s = max(in_transit[0][0] - perf_counter(), 0) if in_transit else None
        for ready in select.select([listener, *other_end], [], [], wait_s)[0]:
            if ready is listener:
                client, server = listener.accept()[0], socket.create_connection((HOST, port))
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                other_end |= {client: server, server: client}
            elif ready in other_end:
                data = b""
                with suppress(OSError):
                    data = ready.recv(1 << 20)
                in_transit.append((perf_counter() + delay_s, other_end[ready], data))
                if not data:
                    del other_end[other_end.pop(ready)]
                    ready.close()
        while in_transit and in_transit[0][0] <= perf_counter():
            _, receiver, data = in_transit.popleft()
            with suppress(OSError):
                receiver.sendall(data) if data else receiver.close()
