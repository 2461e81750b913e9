"""This package helps users test their sagas: it injects faults, moves time, and shows a run's history.

Its names load on first use, because pytest imports this package's plugin in every project that has it
installed.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.testing.advance_clock import aadvance, advance
    from orchestrator.testing.fault_injection.api import aprove, prove
    from orchestrator.testing.fault_injection.result import Proof
    from orchestrator.testing.run_history import history
    from orchestrator.testing.stubs import stub
else:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})


_MODULES = {
    "Proof": "fault_injection.result",
    "aadvance": "advance_clock",
    "advance": "advance_clock",
    "aprove": "fault_injection.api",
    "history": "run_history",
    "prove": "fault_injection.api",
    "stub": "stubs",
}

__all__ = ["Proof", "aadvance", "advance", "aprove", "history", "prove", "stub"]
