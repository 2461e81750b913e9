"""This package produces log records, OpenTelemetry spans and the redacted text of errors."""
