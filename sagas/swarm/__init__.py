"""A manager, agents and reviewers that write a report. README.md says how to run it."""
