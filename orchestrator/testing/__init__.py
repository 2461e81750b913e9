"""For users' tests: find the faults in a saga, move time, and tell a run's history.

The names load on first use, since pytest imports this package's plugin in every project that has it.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrator.testing.advancing import aadvance, advance
    from orchestrator.testing.proof import Proof
    from orchestrator.testing.proving import aprove, prove
    from orchestrator.testing.telling import history
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})


_HOMES = {
    "Proof": "proof",
    "aadvance": "advancing",
    "advance": "advancing",
    "aprove": "proving",
    "history": "telling",
    "prove": "proving",
}

__all__ = ["Proof", "aadvance", "advance", "aprove", "history", "prove"]
