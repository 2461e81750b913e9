"""The console: static files, and the routes that only they use."""
