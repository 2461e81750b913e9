"""A deterministic simulator of the engine. `docs/internals/verification.md` describes it."""
