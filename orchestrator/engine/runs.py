from orchestrator.engine.cache import replay_records as replay_records  # MOVED
from orchestrator.engine.cache import status_at as status_at  # MOVED
from orchestrator.engine.transaction import unused_stream as unused_stream  # MOVED

replayed = replay_records  # MOVED
