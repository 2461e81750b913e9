from orchestrator.queries.token_restriction import TokenScope as TokenScope  # MOVED
from orchestrator.queries.token_restriction import best_ready as best_ready  # MOVED
from orchestrator.queries.token_restriction import within as within  # MOVED
