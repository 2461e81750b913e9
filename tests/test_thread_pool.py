import threading
from functools import partial
from unittest.mock import patch

import pytest

from orchestrator.thread_pool import ThreadPool
from tests.helpers import PATIENCE_S, eventually


def test_every_job_that_blocks_gets_a_thread():
    pool, together, passed = ThreadPool(), threading.Barrier(50), []
    for _ in range(2 * 50):
        pool.submit(lambda: passed.append(together.wait(PATIENCE_S)))

    eventually(lambda: len(passed) == 100)
    pool.stop_idle_threads()


def test_a_finishing_job_hands_its_followers_to_its_own_thread_in_order():
    pool, ran = ThreadPool(), []

    def note(name):
        ran.append((name, threading.get_ident()))

    def first():
        note("first")
        pool.submit(partial(note, "second"), is_last_act=True)

    # This thread is not the pool's, so another must take the job.
    pool.submit(first, is_last_act=True)

    eventually(lambda: len(ran) == 2)
    assert ran == [("first", ran[0][1]), ("second", ran[0][1])]
    pool.stop_idle_threads()


def test_ctrl_c_during_a_submit_does_not_stop_later_jobs():
    pool, ran = ThreadPool(), []
    with patch("threading.Thread.start", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        pool.submit(partial(ran.append, "first"))
    pool.submit(partial(ran.append, "second"))

    eventually(lambda: len(ran) == 2)
    pool.stop_idle_threads()
