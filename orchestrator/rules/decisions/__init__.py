"""Votes, consensus and auctions: what may be said, and when that amounts to an outcome."""
