from orchestrator.app.start import prepare_reruns as prepare  # noqa  # MOVED
