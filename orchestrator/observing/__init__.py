"""What the engine tells `logging` and OpenTelemetry."""
