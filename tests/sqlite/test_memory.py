import platform

import psutil
import pytest

from orchestrator.engine.run_stream import apply_record
from tests.helpers import eventually, saga_of

MIB = 2**20


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps what has been freed")
def test_freed_memory_goes_back_to_the_system_as_runs_leave_the_cache(app, monkeypatch):
    monkeypatch.setattr("orchestrator.engine.cache._MAX_CACHED_BYTES", 0)
    monkeypatch.setattr("orchestrator.engine.cache._TRIM_INTERVAL_S", 0)
    app.enqueue("task")
    # Holes between blocks that stay, as the cache leaves them.
    blocks = [b"x" * (MIB // 32 + number) for number in range(2_048)]
    blocks = blocks[15::16]
    before = psutil.Process().memory_info().rss
    app.enqueue("task")

    eventually(lambda: psutil.Process().memory_info().rss < before - 32 * MIB)


def test_a_batch_of_large_inputs_does_not_stay_in_the_cache(app):
    app.start_many(saga_of(lambda ctx: None), ["x" * (MIB // 8)] * 500)

    assert 0 < app._runtime.engine.cache.streams._bytes <= 32 * MIB


def test_runs_that_are_streaming_are_not_replayed_when_the_cache_is_full(app, monkeypatch):
    monkeypatch.setattr("orchestrator.engine.cache._MAX_CACHED_BYTES", 0)
    runs = [app.enqueue("task", queue="agents") for _ in range(3)]
    claims = []
    for _ in runs:
        claims.append(claim := app.claim("agents", worker="ana"))
        claim.stream().write("x" * 20_000)
    replayed = []
    monkeypatch.setattr(
        "orchestrator.engine.loaded_runs.apply_record",
        lambda *given: replayed.append(given) or apply_record(*given),
    )
    for claim in claims:
        claim.stream().write("more")

    assert replayed == []
