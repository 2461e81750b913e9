from datetime import UTC, datetime

import pytest

from orchestrator import InvalidInput
from orchestrator.durations import to_us
from orchestrator.rules import cron


def times(line):
    found = [to_us(datetime(2026, 3, 1, tzinfo=UTC))]
    for _ in range(30):
        found.append(cron.next_after(line, "UTC", found[-1]))
    return found


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("0 9 ? * MON", "0 9 * * 1"),
        ("0 9 15 * ?", "0 9 15 * *"),
        ("0 9 * * monday-Friday", "0 9 * * 1,2,3,4,5"),
        ("0 9 * * Tues, Thurs", "0 9 * * 2,4"),
        ("0 9 * * MON-SUN", "0 9 * * *"),
        ("0 9 * * SAT-SUN", "0 9 * * 0,6"),
        ("0 9 * * FRI-MON", "0 9 * * 0,1,5,6"),
        ("0 9 * * 5-7", "0 9 * * 0,5,6"),
        ("0 9 * * 7-2", "0 9 * * 0,1,2"),
        ("0 9 * * 7", "0 9 * * 0"),
        ("0 9 * * FRIL", "0 9 * * 5L"),
        ("0 9 * * Monday#2", "0 9 * * 1#2"),
        ("0 22-2 * * *", "0 0,1,2,22,23 * * *"),
        ("0 21-4/2 * * *", "0 1,3,21,23 * * *"),
        ("0 0 30-2 * *", "0 0 1,2,30,31 * *"),
        ("0 0 L November-feb *", "0 0 L 1,2,11,12 *"),
        ("0 0 1 Sept,july *", "0 0 1 7,9 *"),
        ("0/20 09 * * *", "0,20,40 9 * * *"),
        (" @Daily ", "0 0 * * *"),
    ],
)
def test_a_line_fires_as_its_plain_form_does(written, meant):
    assert times(written) == times(meant)


@pytest.mark.parametrize(
    "line", ["0 25-2 * * *", "0 22-2/0 * * *", "0 9 * MON *", "0 9 * * 8-1", "0 9 5-0 * *"]
)
def test_a_value_outside_its_field_is_refused(line):
    with pytest.raises(InvalidInput, match="is not valid"):
        times(line)
