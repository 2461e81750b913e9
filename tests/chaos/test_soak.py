import os
import subprocess

import psutil
import pytest

from tests.chaos.soak.judge import Sample, grown, sample
from tests.chaos.soak.running import Soak
from tests.helpers import eventually, write
from tests.servers.fixtures import running

pytestmark = pytest.mark.skipif(os.name != "posix", reason="counts POSIX file descriptors")

LEAKY = """
    import os, sys, threading

    def thread():
        threading.Thread(target=threading.Event().wait, daemon=True).start()

    leaks = {"memory": lambda: b"x" * 2**20, "threads": thread, "handles": lambda: os.dup(0), "none": int}
    kept = []
    for _ in sys.stdin:
        kept.append(leaks[sys.argv[1]]())
        print(flush=True)
"""


@pytest.mark.parametrize("leak", [*Sample._fields, "none"])
def test_the_judge_names_what_a_process_leaks(spawn, leak):
    process = spawn(write("leaky.py", LEAKY), leak, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    samples = []
    for _ in range(12):
        process.stdin.write(b"\n")
        process.stdout.readline()
        samples.append(sample(psutil.Process(process.pid)))

    assert grown(samples) == ([] if leak == "none" else [leak])


def test_a_warm_up_and_a_spike_are_no_growth():
    warm_up, steady = [Sample(n, n, n) for n in range(20)], [Sample(20, 20, 20)] * 39

    assert grown([*warm_up, *steady, Sample(99, 99, 99)]) == []


def test_the_load_uses_every_feature_that_it_counts(tmp_path):
    with running(Soak, tmp_path) as soak:
        samples = soak.run(seconds=0.5, rate=20)
        # However slow the machine, enough to have each kind of errand.
        for load in soak.loads.values():
            for _ in range(4):
                load.start_errand()
        eventually(lambda: all(all(load.figures().values()) for load in soak.loads.values()))

    assert len(samples) == 6 and all(samples.values())
