"""The event types and the plan, their envelope, and how old ones are read."""
