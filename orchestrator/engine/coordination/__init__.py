"""The commands of facts, markers, triggers and decisions, and how news of them reaches runs."""
