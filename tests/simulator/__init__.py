"""A deterministic simulator of the engine. `docs/simulator.md` says what it does and what it leaves out."""
