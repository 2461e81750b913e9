"""The swarm, for `orchestrator run` and `orchestrator worker`."""

import os
from pathlib import Path

from orchestrator import Orchestrator, Queue

from .agent import research
from .desk import Desk
from .manager import report
from .model import Model

desk = Desk(Model(os.environ.get("SWARM_MODEL_URL", "http://127.0.0.1:8200")), Path("swarm-desk"))
app = Orchestrator(sagas=[report, research], queues=[Queue("model", concurrency=4)], deps=desk)
