"""A decision as it is read: its status, its explanation, and the queries that find it."""
