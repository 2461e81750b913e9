"""Checks that the engine could have written an export. Its hashes cannot: any program can compute those."""
