from orchestrator.http.routing import ServerState as ServerState  # MOVED
