"""This package reads the CSV and JSON that users give to commands. It rejects whatever is ambiguous."""
