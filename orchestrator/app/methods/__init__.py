"""The methods of `Orchestrator`, a class for each topic. Each checks its arguments and delegates."""
