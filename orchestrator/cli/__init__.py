"""This package is the `orchestrator` command.

Each subject, such as `runs` or `queues`, has one module, which holds the flags, the action and the output of
its commands. Commands reach the engine only through `orchestrator.app` and the public objects. They import
those inside their functions, so that `--help` does not have to load the database libraries.
"""
