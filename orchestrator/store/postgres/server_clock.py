"""This module estimates PostgreSQL's time from earlier readings, which saves a round trip."""

from orchestrator.clock import steady


class ServerClock:
    """A `ServerClock` keeps the difference between PostgreSQL's clock and this machine's monotonic clock.

    A reading was taken at some moment between its request and its answer. The estimate assumes the earliest
    such moment, and keeps the lowest difference that all readings allow. So it runs ahead of PostgreSQL by
    the time of the quickest trip to the server. An event's time is then neither before the event was decided,
    nor after the event reached PostgreSQL.
    """

    def __init__(self) -> None:
        # How far a test has moved the database's clock. It is not part of `_difference_us`.
        self.moved_us = 0
        # How long the latest reading took, from its request to its answer.
        self.round_trip_us = 0
        self._difference_us: int | None = None

    def estimate_us(self) -> int | None:
        """Returns the database's time in microseconds since 1970, or None before the first reading."""
        difference_us = self._difference_us
        return None if difference_us is None else int(steady() * 1e6) + difference_us + self.moved_us

    def record(self, server_us: int, moved_us: int, asked_at: float) -> None:
        """Takes in a reading that has just arrived, and that was requested at `asked_at`."""
        highest, lowest = server_us - int(asked_at * 1e6), server_us - int(steady() * 1e6)
        known_us = self._difference_us
        self._difference_us = known_us if known_us is not None and lowest <= known_us < highest else highest
        self.moved_us, self.round_trip_us = moved_us, highest - lowest
