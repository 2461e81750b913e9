"""Runs a check on many inputs, each made from its own seed, and reports every kind of fault once."""

import os
import random
import signal
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest

from orchestrator import InvalidInput, LimitExceeded

SEEDS = int(os.environ.get("ORCHESTRATOR_TEST_SEEDS", 1))
REFUSED = object()
# These tell a hang or a blow-up from any input's honest cost, which is a thousand times less.
_CPU_S = 10
_GROWTH_BYTES = 2**30
_STATM = Path("/proc/self/statm")


class Hang(BaseException):
    """Not an `Exception`, so that the code under test cannot take it for bad input."""


def fuzz(check, per_seed):
    """`check(chance)` makes one input and judges it. The input's number is all that `chance` depends on."""
    faults = {}
    with _bounded_memory():
        for number in range(SEEDS * per_seed):
            try:
                with bounded_time():
                    check(random.Random(number))
            except (Exception, Hang) as error:
                where = traceback.extract_tb(error.__traceback__)[-2 if type(error) is Hang else -1]
                said = "".join(traceback.format_exception(error, limit=-4, chain=False))
                faults.setdefault(
                    (type(error), where.filename, where.lineno), f"Input {number}: {said:.3000}"
                )
                if type(error) is Hang:
                    break
    if faults:
        pytest.fail("\n".join(faults.values()), pytrace=False)


def outcome(read, *arguments, refusals=(InvalidInput, LimitExceeded), **keywords):
    """The value, or `REFUSED` for an error of ours. Any other is raised, with a note of its input."""
    try:
        return read(*arguments, **keywords)
    except refusals as error:
        assert str(error).strip(), "a refusal says why"
        return REFUSED
    except BaseException as error:
        error.add_note(f"given {arguments!r:.600}")
        raise


@contextmanager
def bounded_time():
    """It counts this process's own CPU time, so a busy machine does not set it off."""
    if not hasattr(signal, "setitimer"):
        yield
        return
    before = signal.signal(signal.SIGVTALRM, _interrupt)
    signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_S)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def _interrupt(*_):
    raise Hang


@contextmanager
def _bounded_memory():
    """On Linux, a blow-up becomes a `MemoryError`."""
    if not _STATM.exists():
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    most = int(_STATM.read_text().split()[5]) * resource.getpagesize() + _GROWTH_BYTES
    resource.setrlimit(resource.RLIMIT_DATA, (most if before[0] < 0 else min(most, before[0]), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
