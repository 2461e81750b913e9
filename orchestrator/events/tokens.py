from orchestrator.events.types import Permission as Permission  # MOVED
from orchestrator.events.types import TokenIssued as TokenIssued  # MOVED
from orchestrator.events.types import TokenRevoked as TokenRevoked  # MOVED
