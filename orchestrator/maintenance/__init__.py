"""This package looks after the event log as a whole: verify, rebuild, compact, export and import."""
