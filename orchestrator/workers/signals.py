"""Turns SIGTERM and Ctrl-C into a graceful stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def stopping_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """SIGTERM calls `stop`. So does Ctrl-C, which is raised afterwards, or at once if it comes again.

    Only the main thread can have signals; in any other this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    interrupted = False

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal interrupted
        if number == signal.SIGINT:
            if interrupted:
                raise KeyboardInterrupt
            interrupted = True
        stop()
        own = previous.get(number)
        if number == signal.SIGTERM and callable(own):
            own(number, frame)

    # An ignored signal stays ignored, as for a job that a shell has put in the background.
    previous = {int(number): signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    previous = {number: own for number, own in previous.items() if own not in (signal.SIG_IGN, None)}
    for number in previous:
        signal.signal(number, handle)
    try:
        yield
    finally:
        for number, own in previous.items():
            signal.signal(number, own)
    if interrupted:
        raise KeyboardInterrupt
