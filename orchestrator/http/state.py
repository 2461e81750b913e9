"""What the routes of one server share."""

import threading
from dataclasses import dataclass, field
from typing import Any

from starlette.requests import Request

from orchestrator.app.service import Service
from orchestrator.http.auth import Authenticator
from orchestrator.http.metrics import Metrics


@dataclass(slots=True)
class ServerState:
    service: Service
    gate: Authenticator
    meters: Metrics = field(default_factory=Metrics)
    # Held through a verify, rebuild, compaction or export, each of which opens connections of its own.
    upkeep: threading.Lock = field(default_factory=threading.Lock)
    # Made on first use, since importing the SDK takes time and memory.
    mcp: Any = None
    # Its requests that are under way.
    exchanges: set[Any] = field(default_factory=set)


def site_of(request: Request) -> ServerState:
    site: ServerState = request.app.state.site
    return site
