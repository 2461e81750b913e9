from orchestrator.history.log_reader import LogReader

Sources = LogReader  # MOVED
