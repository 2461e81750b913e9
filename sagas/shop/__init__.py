"""A shop's checkout, on FastAPI and PostgreSQL. README.md says how to run it."""
