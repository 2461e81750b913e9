"""The log in PostgreSQL: many writers at once, each holding only the streams that it changes."""
