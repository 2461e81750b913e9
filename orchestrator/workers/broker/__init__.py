"""Dramatiq as the fleet. A message only says that there is work; the claim is made in the log."""
