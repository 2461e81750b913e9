from orchestrator.coordination.deferred_work import process as process  # MOVED

attend = process  # MOVED
