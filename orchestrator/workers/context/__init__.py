"""The `Context` that an attempt is given, in layers: its values, what it stores, its waits, its facts."""
