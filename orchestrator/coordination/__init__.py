"""This package holds facts, markers and decisions, which applications and steps use to coordinate."""
