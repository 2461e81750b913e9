"""Shows that long-lived processes do not grow."""
