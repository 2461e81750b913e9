"""This package implements decisions: votes, consensus and auctions that reach one recorded outcome."""
