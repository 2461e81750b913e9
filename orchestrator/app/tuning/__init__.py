"""Advice on a deployment's settings, from its own log."""
