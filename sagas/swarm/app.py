"""The swarm, for `orchestrator run` and `orchestrator worker`."""

from orchestrator import Orchestrator, Queue

from .agent import research
from .manager import report

app = Orchestrator(sagas=[report, research], queues=[Queue("research", concurrency=4)])
