"""The interface that no release may break."""

import ast
import asyncio
import inspect

import pytest

import orchestrator
from orchestrator import testing
from tests.surface import listing, typed_program

WITH_IO = ["Orchestrator", "Run", "Claim", "Escalation", "Context", "Tokens", "ViewHandle"]
WITH_IO += ["Facts", "Markers", "Decisions", "Decision"]


def test_the_interface_is_as_pinned():
    """After adding to it, run `python -m tests.surface.listing`. A released line may only grow."""
    assert listing.lines() == listing.PINNED.read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("module", [orchestrator, testing])
def test_the_type_checker_is_shown_the_names_that_load(module):
    imports = [
        node for node in ast.walk(ast.parse(inspect.getsource(module))) if isinstance(node, ast.ImportFrom)
    ]
    shown = {
        each.name: node.module
        for node in imports
        for each in node.names
        if node.module.startswith("orchestrator.") and each.name in module.__all__
    }

    assert shown == {name: getattr(module, name).__module__ for name in module.__all__}
    assert set(module.__all__) <= set(dir(module))


WITHOUT_IO = {
    "Context": {"result", "now", "uuid", "random", "changed", "continue_as_new", "scope", "entity", "stream"},
    "Claim": {"stream"},
    "Orchestrator": {"entity"},
}


@pytest.mark.parametrize("name", WITH_IO)
def test_each_method_has_an_awaitable_twin_with_its_parameters(name):
    methods = dict(inspect.getmembers(getattr(orchestrator, name), inspect.isfunction))
    twins = {key for key, method in methods.items() if inspect.iscoroutinefunction(method)}
    # These two are used with `async with` and `async for`.
    twins |= {"aworker", "astream"}
    for key in (each for each in methods.keys() - twins if each[0] != "_"):
        if key not in WITHOUT_IO.get(name, ()):
            [twin] = (each for each in twins if each == f"a{key}" or (key == "wait" and "await_" in each))
            assert listing.signature(methods[twin]).startswith(listing.signature(methods[key]))


def test_the_typed_program_runs(url):
    with typed_program.application(url) as app:
        assert typed_program.ship(app) == typed_program.Truck(id="A1")
        assert asyncio.run(typed_program.ship_awaiting(app)) == ["0", "1"]
