"""This package claims tasks from the queues and runs the user's code for them."""
