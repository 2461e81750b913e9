"""This package stores the event log, its projections and its files, on SQLite or PostgreSQL.

The layers above use `Database` and `Connection`. The folders `sqlite/` and `postgres/` implement them.
"""
