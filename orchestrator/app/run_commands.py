from orchestrator.app.start import prepare_reruns

prepare = prepare_reruns  # MOVED
