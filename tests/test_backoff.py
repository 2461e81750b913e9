"""These tests check the pauses that a `Backoff` chooses, on a clock that only the pauses move."""

import pytest

from orchestrator import backoff


def test_pauses_follow_the_time_waited_within_their_bounds(monkeypatch):
    pauses = []
    monkeypatch.setattr(backoff, "steady", lambda: sum(pauses))
    monkeypatch.setattr(backoff._jitter, "random", lambda: 0.5)
    waiting = backoff.Backoff(1, shortest_s=0.002, longest_s=0.03, growth=1 / 12)
    while not waiting.has_expired:
        pauses.append(waiting.next_pause_s())

    assert pauses[:12] == [0.002] * 12
    assert pauses[30] == pytest.approx(sum(pauses[:30]) / 12)
    assert pauses[-1] == 0.03
