"""This package holds the engine's rules as pure functions, with no I/O, clock, randomness or user code.

`state_machine` is the entry point to the state machine of a run, and `state` defines a run's state. Each
subject of a run, such as `claims`, `signals` or `children`, has one module with three kinds of function:

- `@decides(SomeCommand)` returns the events that the command leads to, or raises a refusal.
- `@evolves(SomeEvent, valid_if=...)` applies the event to the run's state.
- The function given as `valid_if` says whether the event can follow a state. It is called only to check
  the events of an export file that is being imported.

`access_tokens`, `breaker`, `cron`, `queues` and `workers` hold the rules of the streams that are not runs.
"""
