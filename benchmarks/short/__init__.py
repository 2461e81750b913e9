"""Three-step sagas: their rates and latency beside the peers, and what a worker costs."""
