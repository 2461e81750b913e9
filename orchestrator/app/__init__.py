"""This package is the facade: `Orchestrator`, `Run` and `Claim`, and all else that the surfaces may call."""
