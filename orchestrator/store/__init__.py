"""The tables, appending and reading, and all that differs by database."""
