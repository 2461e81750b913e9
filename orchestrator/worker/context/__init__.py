"""This package implements the `ctx` that a step receives, and makes it safe for the step to run again.

A step starts again from its first line after each wait, retry or crash. Each such execution is a *pass*.
The modules here use four more terms:

- A *call* is a checkpoint, a write, a child run or a wait. It is stored under a name, and a later pass gets
  the stored outcome without making the call again.
- An *answer* is a value that the step has read through `ctx`, or an error that a call has raised. It is
  stored with the next call, so that a later pass sees the same.
- A *stem* is the beginning of a generated name. The second `ctx.now()` of a pass has the stem "now" and
  the number 2.
- A *flow* is an asyncio task or a thread. The step's function runs in the *main* flow, and may start others.
"""
