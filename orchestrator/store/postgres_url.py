from orchestrator.store.postgres.url import parse as parse  # MOVED
