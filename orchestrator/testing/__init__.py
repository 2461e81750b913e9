"""For users' tests: find the faults in a saga, move time, and tell a run's history.

The names load on first use, since pytest imports this package's plugin in every project that has it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.testing.advance_clock import aadvance, advance
    from orchestrator.testing.proof.api import aprove, prove
    from orchestrator.testing.proof.result import Proof
    from orchestrator.testing.run_history import history
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})


_HOMES = {
    "Proof": "proof.result",
    "aadvance": "advance_clock",
    "advance": "advance_clock",
    "aprove": "proof.api",
    "history": "run_history",
    "prove": "proof.api",
}

__all__ = ["Proof", "aadvance", "advance", "aprove", "history", "prove"]
