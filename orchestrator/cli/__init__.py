"""This package is the `orchestrator` command.

Each noun has one module, such as `runs` or `queues`, which holds the flags, the action and the output of its
commands. Commands reach the engine only through `orchestrator.app` and the public objects. They import those
inside their functions, so that `--help` does not have to load the database libraries.
"""
