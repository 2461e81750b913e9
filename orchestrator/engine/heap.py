"""Hands freed memory back to the system, where the C library would keep it.

glibc gives threads heaps of their own, and what one has freed serves no other. A cached run is in the heap of
whichever thread read it, so in time each heap grows to the size of the whole cache.
"""

import sys
import threading
from contextlib import suppress

from orchestrator.clock import steady

_PAUSE_S = 10.0


class Trimmer:
    def __init__(self) -> None:
        self._trimmed_at = steady()

    def note_freed(self) -> None:
        if sys.platform == "linux" and steady() - self._trimmed_at >= _PAUSE_S:
            self._trimmed_at = steady()
            # In a thread, since it takes longer the more the process holds. None starts during an exit.
            with suppress(RuntimeError):
                threading.Thread(target=_trim, name="orchestrator-trim", daemon=True).start()


def _trim() -> None:
    # Python may be built without ctypes, and other C libraries have no such call.
    with suppress(ImportError, OSError, AttributeError):
        import ctypes

        ctypes.CDLL(None).malloc_trim(ctypes.c_size_t(0))
