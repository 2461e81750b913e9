"""The one transaction that every write goes through, batched, and the commands of runs."""
