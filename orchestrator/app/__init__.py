"""The facade: `Orchestrator`, `Run` and `Claim`."""
