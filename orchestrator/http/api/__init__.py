"""This package has the routes of the public HTTP API, with one module for each kind of resource.

A route parses its request, calls the facade in `orchestrator.app`, and builds the response. Its docstring,
and those of its models, appear in the OpenAPI document. The name of its function is its `operationId`.
"""
