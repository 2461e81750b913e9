from functools import partial
from pathlib import Path
from typing import Any, Optional

import pytest
from pydantic import BaseModel

from orchestrator import (
    DefinitionError,
    InvalidInput,
    LimitExceeded,
    Orchestrator,
    Queue,
    Retry,
    Saga,
    durations,
)
from tests.helpers import recording, saga_of


def nothing(ctx):
    pass


@pytest.mark.parametrize(
    ("after", "message"),
    [
        ({"a": ["b"], "b": ["a"]}, "cycle: 'a' -> 'b' -> 'a'"),
        ({"a": ["a"]}, "cycle: 'a' -> 'a'"),
        ({"reserve": [], "b": ["reserv"]}, "after 'reserv'.*Did you mean 'reserve'"),
        ({}, "has no steps"),
    ],
)
def test_a_bad_graph_is_refused_before_any_io(after, message):
    with pytest.raises(DefinitionError, match=message):
        Orchestrator(sagas=[recording([], after)])
    assert not list(Path().iterdir())


def test_names_are_not_shared():
    with pytest.raises(DefinitionError, match="two steps named 'nothing'"):
        saga_of(nothing, nothing)
    with pytest.raises(DefinitionError, match="Two sagas are named 'saga'"):
        Orchestrator(sagas=[saga_of(nothing), saga_of(nothing)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timout": 1}, "Did you mean 'timeout'"),
        ({"timeout": 0}, "more than 0"),
        ({"timeout": float("nan")}, "timeout"),
        ({"retry": 3}, "must be a Retry"),
        ({"on_failure": "skipp"}, "Did you mean 'skip'"),
        ({"priority": "high"}, "whole number"),
        ({"queue": ""}, "empty"),
        ({"name": "a\0b"}, "NUL"),
        ({"after": [nothing]}, "steps or their names"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(DefinitionError, match=message):
        Saga("saga").step(nothing, **options)


@pytest.mark.parametrize("options", [{"max_attempts": 0}, {"initial_delay": -1}, {"backoff": "linear"}])
def test_a_bad_retry_is_named(options):
    with pytest.raises(DefinitionError, match=next(iter(options))):
        Retry(**options)


def test_a_function_of_the_wrong_shape_is_refused():
    with pytest.raises(DefinitionError, match=r"called as fn\(ctx\)"):
        Saga("saga").step(lambda: None)
    with pytest.raises(DefinitionError, match=r"called as fn\(ctx, result\)"):
        Saga("saga").step(nothing).compensate(nothing)


def test_a_type_that_json_cannot_hold_is_refused():
    class Socket: ...

    def connect(ctx) -> Socket: ...

    with pytest.raises(DefinitionError, match=r"Step 'connect'.*cannot be stored"):
        Orchestrator(sagas=[saga_of(connect)])


@pytest.mark.parametrize("annotation", [int, "int", list[int | None]])
def test_an_undo_must_expect_none_or_say_that_it_does_not(annotation):
    def undo(ctx, result: annotation): ...

    with pytest.raises(DefinitionError, match=r"`\| None`.*unfinished=False"):
        Saga("saga").step(nothing).compensate(undo)
    assert Saga("saga").step(nothing).compensate(unfinished=False)(undo) is undo


@pytest.mark.parametrize("annotation", [int | None, "int | None", Optional[int], None, Any, object])  # noqa: UP045
def test_an_undo_that_expects_none_is_taken(annotation):
    def undo(ctx, result: annotation): ...

    assert Saga("saga").step(nothing).compensate(undo) is undo


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (Saga[str], {}, "declared to take str, but its input= is int"),
        (Saga[int, int], {}, "declared to give int, but its last step, 'text', gives str"),
        (Saga[int, str], {"each": lambda ctx: [1]}, "declared to give str, but .* gives list"),
    ],
)
def test_type_arguments_must_agree_with_the_graph(app, kind, options, message):
    def text(ctx) -> str:
        return "text"

    wrong, right = kind("wrong", input=int), Saga[int, str | list[str]]("right", input=int)
    for saga in (wrong, right):
        saga.step(text, **options)

    with pytest.raises(DefinitionError, match=message):
        Orchestrator(sagas=[wrong])
    assert app.run(right, 1).result() == (["text"] if options else "text")


def test_any_callable_is_a_step(app):
    class Local(BaseModel):
        n: int

    class Counter:
        async def __call__(self, ctx) -> "Local":
            return Local(n=ctx.result("add") + 1)

    def add(amount, ctx: "OnlyImportedForTypeCheckers", extra=10):  # noqa: F821
        return amount + extra

    async def later(ctx):
        return ctx.result("Counter").n * 2

    saga = saga_of(partial(add, 5), Counter(), lambda ctx: later(ctx))

    assert app.run(saga).result() == 32


def test_ten_thousand_steps_is_the_limit():
    saga = Saga("wide")
    for index in range(10_000):
        saga.remote(str(index))

    with pytest.raises(LimitExceeded, match="10,000 steps"):
        saga.remote("one more")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("500ms", 0.5), ("30s", 30), ("5m", 300), ("2h", 7_200), ("7d", 604_800), ("1.5", 1.5)],
)
def test_durations(text, seconds):
    assert durations.parse(text, "--lease") == seconds


@pytest.mark.parametrize("text", ["", "-1", "5 minutes", "nan", "1e9", "9" * 400])
def test_bad_durations(text):
    with pytest.raises(InvalidInput, match="--lease"):
        durations.parse(text, "--lease")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(
            ({name: value}, f"{name} of queue 'q' must be a whole number from 1")
            for name in ("concurrency", "per_key", "max_depth")
            for value in (0, -1, 1.5, True)
        ),
        *(
            ({"rate": rate}, "In queue 'q', rate .* is not a rate")
            for rate in ("fast", "0/s", "-5/s", "5/", "5/0s", "5/parsec", "nan/s", "inf/s", "", 0, True)
        ),
        ({"policy": "round-robin"}, "Did you mean 'round_robin'"),
        ({"steal": "no"}, "steal of queue 'q' must be True or False"),
        ({"steal_after": -1}, "steal_after of queue 'q' must be 0 or more"),
    ],
)
def test_a_bad_queue_setting_is_refused_by_name(settings, message):
    with pytest.raises(DefinitionError, match=message):
        Queue("q", **settings)


@pytest.mark.parametrize("queues", [["q"], "q", Queue("q"), [Queue("q"), Queue("q", per_key=1)]])
def test_queues_are_a_list_of_distinct_queue_objects(queues):
    with pytest.raises(DefinitionError, match=r"list of Queue objects|declared twice"):
        Orchestrator(queues=queues)
