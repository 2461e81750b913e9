"""The `Context` that an attempt is given, in layers: its values, what it stores, and its waits."""
