import pytest
from freezegun import freeze_time

from orchestrator import InvalidInput, RetryAfter


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("120", 120),
        (" 0.5 ", 0.5),
        ("Sun, 01 Mar 2026 09:01:30 GMT", 90),
        ("Sun Mar  1 09:00:10 2026", 10),
        ("Sun, 01 Mar 2026 08:00:00 GMT", 0),
    ],
)
def test_it_reads_the_http_header(header, seconds):
    with freeze_time("2026-03-01 09:00:00Z"):
        assert RetryAfter(header).duration == seconds


@pytest.mark.parametrize("header", ["", "soon", "-1", "nan", "1e99", "Sun, 41 Mar 2026 09:00:00 GMT", None])
def test_any_other_text_is_refused(header):
    with pytest.raises(InvalidInput, match="RetryAfter"):
        RetryAfter(header)
