"""This package stores the event log, its projections and its files, on SQLite or PostgreSQL.

Other packages use the interfaces `Database` and `Connection`, which `sqlite/` and `postgres/` implement.
"""
