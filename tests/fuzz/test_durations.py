"""Durations and rates, against a reading in exact fractions."""

from contextlib import suppress
from fractions import Fraction
from string import ascii_letters

import pytest

from orchestrator import DefinitionError, InvalidInput, Queue, durations
from orchestrator.rules import queues
from tests.fuzz.harness import REFUSED, bounded_time, fuzz, outcome
from tests.fuzz.mutating import mutated

UNITS = {"ms": Fraction(1, 1_000), "": 1, "s": 1, "m": 60, "h": 3_600, "d": 86_400}
WORDS = {"sec": 1, "second": 1, "min": 60, "minute": 60, "hr": 3_600, "hour": 3_600, "day": 86_400}
PERIODS = UNITS | WORDS | {f"{word}s": size for word, size in WORDS.items()}
CENTURY_S = 100 * 365 * 86_400


def numeral(chance):
    whole, part = (chance.randrange(10 ** chance.randint(1, 6)) for _ in range(2))
    return chance.choice([f"{whole}", f"{whole}", f"{whole}.{part}", f".{part}", f"{whole}.", f"0{whole}"])


def exactly(text, units, implied=""):
    """In seconds, or None."""
    text = text.strip()
    number = text.rstrip(ascii_letters)
    unit, number = text[len(number) :], number.rstrip(" ") or implied
    if unit in units and number.isascii() and number.replace(".", "", 1).isdigit():
        return Fraction(number) * units[unit]
    return None


def test_durations():
    def check(chance):
        text = numeral(chance) + chance.choice(["", " "]) + chance.choice(list(UNITS))
        text = mutated(chance, text, list(PERIODS)) if chance.random() < 0.7 else text
        found = outcome(durations.parse, text, "it")
        if len(text) > 100:
            return
        if (right := exactly(text, UNITS)) is None or right > CENTURY_S:
            assert found is REFUSED, text
        else:
            assert found == pytest.approx(float(right), rel=1e-12), text
            assert durations.parse(durations.in_words(found), "it") == pytest.approx(found, 0.05, 1e-6)

    fuzz(check, 1_000)


def test_rates():
    def check(chance):
        text = f"{numeral(chance)}/{chance.choice(['', numeral(chance)])}{chance.choice(list(PERIODS))}"
        text = mutated(chance, text, ["1e308", *PERIODS]) if chance.random() < 0.7 else text
        found = outcome(durations.spacing, text, "it")
        if len(text) > 100:
            return
        count, slash, period = text.partition("/")
        right = None
        with suppress(ValueError, TypeError, ArithmeticError):
            if (period.strip() or not slash) and (period_s := exactly(period, PERIODS, "1")) <= CENTURY_S:
                right = float(period_s) / float(count.strip())
        if right is None or not 0 < right <= CENTURY_S:
            assert found is REFUSED, text
        else:
            assert found == pytest.approx(right, rel=1e-9), text
            assert queues.allowed_starts(0, found * 1e6, 50_000)[1] >= 1, text

    fuzz(check, 1_000)


@pytest.mark.parametrize(("text", "gap_s"), [("1/.5s", 0.5), ("10/.5m", 3), ("1e308/.001ms", 1e-12)])
def test_rates_that_were_found(text, gap_s):
    assert durations.spacing(text, "rate") == gap_s


@pytest.mark.parametrize("text", ["1/.", "1/.s", "1/.sec"])
def test_a_point_is_no_period(make_app, text):
    with pytest.raises(DefinitionError, match="is not a rate"):
        make_app(queues=[Queue("default", rate=text)])


def test_a_long_number_or_unit_is_refused_and_does_not_hang():
    with bounded_time(), pytest.raises(InvalidInput, match="is not a duration"):
        durations.parse("1" * 200_000 + "!", "timeout")
    with bounded_time(), pytest.raises(InvalidInput, match="is not a rate"):
        durations.spacing("1/" + "s" * 200_000 + "!", "rate")
