"""This package makes the agents of other frameworks durable. Each framework is an extra."""
