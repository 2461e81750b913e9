"""Moves the clock that a user's code reads, as far as a scenario has moved the log's."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta

import time_machine

from orchestrator import clock
from orchestrator.durations import micros

# A process has one clock, so the scenarios of proofs that run at once take turns.
_turn = threading.RLock()


@contextmanager
def movable() -> Iterator[Callable[[int], None]]:
    """Gives a function that moves it on by so many microseconds. It is put back at the end."""
    traveller = None

    def move_by(span_us: int) -> None:
        nonlocal traveller
        span = timedelta(microseconds=span_us)
        if traveller is not None:
            traveller.shift(span)
            return
        # It refuses while freezegun holds the clock, which then stays where the test has put it.
        with suppress(RuntimeError), ExitStack() as moving:
            moving.enter_context(_engines_unmoved())
            traveller = moving.enter_context(time_machine.travel(span))
            stack.push(moving.pop_all())

    with _turn, ExitStack() as stack:
        yield move_by


@contextmanager
def _engines_unmoved() -> Iterator[None]:
    """A worker of another SQLite database in this process would fire its timers early."""
    outer, began_us, began = clock.unmoved_us, clock.now_us(), clock.steady()
    clock.unmoved_us = lambda: began_us + micros(clock.steady() - began)
    try:
        yield
    finally:
        clock.unmoved_us = outer
