"""From Python 3.14 on, an annotation needs no quotes to name what is defined later, or never imported."""

import sys
from fractions import Fraction
from importlib import import_module
from pathlib import Path

import pytest

from orchestrator import DefinitionError, Orchestrator

SOURCE = """
import dataclasses
from typing import TYPE_CHECKING, Annotated, NamedTuple, NotRequired, TypedDict

import dramatiq
from dramatiq.brokers.stub import StubBroker
from pydantic import BaseModel, Field

from orchestrator import Saga

if TYPE_CHECKING:
    import fractions
    from fractions import Fraction

    from nowhere import Missing
    from orchestrator import Context

def one_in(parts):
    return __import__('fractions').Fraction(1, parts)

{kind}

saga = Saga("saga", input={input})

{step}
"""
KINDS = {
    "model": "class Kind(BaseModel):\n    part: Fraction",
    "constrained": "class Kind(BaseModel):\n    part: Annotated[Fraction, Field(description='a')] | None",
    "dataclass": "@dataclasses.dataclass\nclass Kind:\n    part: fractions.Fraction | None",
    "named tuple": "class Kind(NamedTuple):\n    part: Fraction",
    "typed dict": "class Kind(TypedDict):\n    part: Fraction\n    inner: NotRequired[list[Kind]]",
}
ACTOR = "@saga.step\n@dramatiq.actor(broker=StubBroker())\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """An older Python gets the same module with the import that defers its annotations."""
    monkeypatch.syspath_prepend(tmp_path)

    def saga_in(step, kind="", input=None):
        future = "" if sys.version_info >= (3, 14) else "from __future__ import annotations"
        Path("deferred.py").write_text(future + SOURCE.format(kind=kind, input=input, step=step))
        return import_module("deferred").saga

    yield saga_in
    sys.modules.pop("deferred", None)


@pytest.mark.parametrize("kind", KINDS)
def test_a_field_of_an_input_may_name_a_type_that_is_imported_for_type_checkers(app, load, kind):
    part = "ctx.input['part']" if kind == "typed dict" else "ctx.input.part"
    saga = load(f"@saga.step\ndef step(ctx: Missing):\n    return repr({part})", KINDS[kind], "Kind")

    assert app.run(saga, {"part": "1/2"}).result() == "Fraction(1, 2)"


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_may_be_of_a_type_that_is_defined_further_down(app, load, kind):
    step = "@saga.step\ndef step(ctx) -> list[Kind]:\n    return [Kind(part=one_in(2))]"

    [result] = app.run(load(f"{step}\n{KINDS[kind]}")).result()

    assert result == sys.modules["deferred"].Kind(part=Fraction(1, 2))


@pytest.mark.parametrize(
    "head",
    [
        "@saga.step\ndef step(context: Context[Missing])",
        f"{ACTOR}def step(context: Context)",
        f"{ACTOR}def step(context: Context[Missing])",
        f"{ACTOR}def step(context: Missing = None)",
    ],
)
def test_a_signature_may_name_types_that_are_imported_for_type_checkers(app, load, head):
    body = "return one_in(3 if context is None else 2)"

    result = app.run(load(f"{head} -> Fraction | None:\n    {body}")).result()

    assert result == Fraction(1, 2 if "Context" in head else 3)


@pytest.mark.parametrize(
    ("step", "input"),
    [("@saga.step\ndef step(ctx) -> list[Missing]: ...", None), ("@saga.step\ndef step(ctx): ...", "Kind")],
)
def test_a_type_that_exists_nowhere_is_named(load, step, input):
    with pytest.raises(DefinitionError, match="'Missing' is not defined"):
        Orchestrator(sagas=[load(step, "class Kind(BaseModel):\n    part: Missing", input)])


@pytest.mark.skipif(sys.version_info < (3, 12), reason="type parameters need Python 3.12")
@pytest.mark.parametrize(
    "step",
    [
        "@saga.step\ndef step[T](ctx) -> 'list[T]': return [1]",
        "class Steps[T]:\n    def step(self, ctx) -> 'list[T]': return [1]\nsaga.step(Steps().step)",
    ],
)
def test_an_annotation_that_is_text_may_name_a_type_parameter(app, load, step):
    assert app.run(load(step)).result() == [1]
