from orchestrator.worker.context.protocol import Child as Child  # MOVED
from orchestrator.worker.context.protocol import Context as Context  # MOVED
