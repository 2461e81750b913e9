"""What users write. A saga compiles to a plan, and to the handlers that run its steps."""
