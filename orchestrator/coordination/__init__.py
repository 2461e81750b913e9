"""This package lets applications and steps coordinate through facts, markers and decisions.

A fact is a shared, versioned value. A marker is a key that agents compete for. A decision is a vote, a
consensus or an auction.
"""
