"""What the routes of one server share."""

import threading
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request

from orchestrator.http.gate import Gate
from orchestrator.http.metrics import Meters
from orchestrator.serving.service import Service


@dataclass(slots=True)
class Site:
    service: Service
    gate: Gate
    meters: Meters = field(default_factory=Meters)
    # Held through a verify, rebuild, compaction or export, each of which opens connections of its own.
    upkeep: threading.Lock = field(default_factory=threading.Lock)
    # Made on first use, since importing the SDK takes time and memory.
    mcp: Any = None
    # Its requests that are under way.
    exchanges: set[Any] = field(default_factory=set)


def site_of(request: Request) -> Site:
    site: Site = request.app.state.site
    return site
