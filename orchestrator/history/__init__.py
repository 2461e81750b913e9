"""This package reads the event log to say what has happened: replay, explanations, reports and search."""
