"""This package keeps the event log in PostgreSQL, where each writer locks only the streams that it changes.

Start with `transaction_sql.py` for the statements of a commit, and with `database.py` for the connections.
"""
