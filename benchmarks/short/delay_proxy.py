"""A proxy that delays each direction of a connection, so that a local server seems to be further away."""

import multiprocessing
import select
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from ctypes import c_double
from statistics import median
from time import perf_counter
from timeit import repeat

import psycopg

HOST = "127.0.0.1"


@contextmanager
def delayed(url: str, port: int, round_trip_s: float) -> Iterator[int]:
    """Gives a port that leads to PostgreSQL's `port`, and makes each round trip `round_trip_s` longer."""
    delay_s = multiprocessing.RawValue("d", round_trip_s / 2)
    with socket.create_server((HOST, 0)) as listener:
        process = multiprocessing.Process(target=_serve, args=(listener, port, delay_s), daemon=True)
        process.start()
        try:
            own_port = listener.getsockname()[1]
            # Waking the proxy takes time too, so its delay is adjusted until the total is right.
            for _ in range(4):
                added_s = _round_trip_s(url, own_port) - _round_trip_s(url, port)
                delay_s.value = max(delay_s.value + (round_trip_s - added_s) / 2, 0)
            print(
                f"The proxy adds {1000 * (_round_trip_s(url, own_port) - _round_trip_s(url, port)):.2f} ms."
            )
            yield own_port
        finally:
            process.kill()
            process.join()


def _round_trip_s(url: str, port: int) -> float:
    with psycopg.connect(url, port=port, autocommit=True) as connection:
        return median(repeat(lambda: connection.execute("SELECT 1"), number=1, repeat=500))


def _serve(listener: socket.socket, port: int, delay_s: c_double) -> None:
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
                in_transit.append((perf_counter() + delay_s.value, other_end[ready], data))
                if not data:
                    del other_end[other_end.pop(ready)]
                    ready.close()
        while in_transit and in_transit[0][0] <= perf_counter():
            _, receiver, data = in_transit.popleft()
            with suppress(OSError):
                receiver.sendall(data) if data else receiver.close()
