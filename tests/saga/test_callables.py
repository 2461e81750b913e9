"""The callables and annotations that people write are taken, and those that could never run are refused."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, NewType, NotRequired
from unittest.mock import AsyncMock, Mock

import pytest
from pydantic import BaseModel

from orchestrator import DefinitionError, Orchestrator, Saga, View
from tests.helpers import one_step, saga_of

if TYPE_CHECKING:
    import ipaddress as ip  # noqa: F401
    from fractions import Fraction

    from nowhere import Missing

DAY = date(2026, 3, 1)


class Parcel(typing.TypedDict):
    day: date
    inner: NotRequired[list[Parcel]]


@dataclasses.dataclass
class Load:
    parcels: list[Parcel]
    share: Fraction | None = None


class Share(BaseModel):
    part: Fraction


class Pair(NamedTuple):
    day: date
    parcel: Parcel


class Colour(Enum):
    RED = 1


Sku = NewType("Sku", str)
HALF = __import__("fractions").Fraction(1, 2)
PARCEL = {"day": DAY, "inner": [{"day": DAY}]}


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        ("Parcel", PARCEL),
        ("dict[str, Parcel | None]", {"a": PARCEL}),
        ("Load", Load([PARCEL], HALF)),
        ("Pair", Pair(DAY, PARCEL)),
        ("Fraction", HALF),
        ("list[ip.IPv4Address]", [__import__("ipaddress").IPv4Address(1)]),
        ("Iterable[date]", [DAY]),
        (Sequence[date], [DAY]),
        (Mapping[date, int], {DAY: 1}),
        (Literal["a"], "a"),
        (Colour, Colour.RED),
        (Sku, "a"),
        (Path, Path("a")),
        (object, [1]),
        (typing.TypeVar("T"), 1),
        (typing.Optional["date"], DAY),
    ],
    ids=str,
)
def test_a_result_comes_back_by_its_annotation(app, annotation, value):
    def step(ctx: Missing):
        return value

    step.__annotations__["return"] = annotation

    assert app.run(saga_of(step)).result() == value


def test_a_model_may_name_a_type_that_is_imported_for_type_checkers(app):
    assert app.run(
        one_step(lambda ctx: ctx.input.part == HALF, saga={"input": Share}), {"part": "1/2"}
    ).result()


def test_local_types_may_be_declared_after_the_saga_and_its_steps(app):
    def build():
        class Order(BaseModel):
            line: Line

        saga = Saga("saga", input=Order)

        @saga.step
        def pack(ctx) -> Box:
            def fetch() -> Box:
                return Box(Label(ctx.input.line.day))

            return ctx.checkpoint("box", fetch)

        class Line(BaseModel):
            day: date

        @dataclasses.dataclass
        class Box:
            label: Label

        @dataclasses.dataclass
        class Label:
            day: date

        return saga

    assert app.run(build(), {"line": {"day": "2026-03-01"}}).result().label.day == DAY


def test_a_type_that_exists_nowhere_is_named():
    class Order(BaseModel):
        line: Missing

    def step(ctx) -> Missing: ...

    for saga in (saga_of(step), one_step(lambda ctx: 1, saga={"input": Order})):
        with pytest.raises(DefinitionError, match="'Missing' is not defined"):
            Orchestrator(sagas=[saga])


class Service:
    @dataclasses.dataclass
    class Answer:
        day: date

    def method(self, ctx) -> Answer:
        return self.Answer(DAY)

    async def __call__(self, ctx, day=DAY) -> Answer:
        return self.Answer(day)

    @classmethod
    def of_class(cls, ctx) -> Answer:
        return cls.Answer(DAY)

    @staticmethod
    def static(ctx, *, day=DAY) -> Service.Answer:
        return Service.Answer(day)

    other = functools.partialmethod(method)


def supplying(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, DAY, **kwargs)

    return wrapper


@supplying
def injected(ctx, day) -> Service.Answer:
    return Service.Answer(day)


@supplying
async def injected_async(ctx, day) -> Service.Answer:
    return Service.Answer(day)


@pytest.mark.parametrize(
    "fn",
    [
        Service().method,
        Service(),
        Service.of_class,
        Service.static,
        Service().other,
        functools.partial(Service(), day=DAY),
        functools.partial(Service.method, Service()),
        functools.partial(injected),
        functools.cache(Service.static),
        supplying(Service()),
        injected,
        injected_async,
    ],
)
def test_any_callable_keeps_its_result_type(app, fn):
    assert app.run(one_step(fn)).result() == Service.Answer(DAY)


@pytest.mark.parametrize("mock", [Mock, AsyncMock])
def test_a_mock_is_a_step(app, mock):
    assert app.run(saga_of(mock(return_value=1))).result() == 1


def test_a_class_as_a_checkpoint_gives_its_instance(app):
    class Ticket(BaseModel):
        day: date = DAY

    assert app.run(one_step(lambda ctx: ctx.checkpoint("ticket", Ticket).day.year)).result() == 2026


def generator(*_):
    yield


async def async_generator(*_):
    yield


class Generating:
    def __call__(self, *_):
        yield


DECLARATIONS: dict[str, Any] = {
    "Step 'step'": one_step,
    "compensation": lambda fn: Saga("saga").step(print).compensate(fn),
    "fallback": lambda fn: one_step(print, on_failure=fn),
    "when=": lambda fn: one_step(print, when=fn),
    "on_end": lambda fn: Saga("saga").on_end(fn),
    "on_escalation": lambda fn: Saga("saga").on_escalation(fn),
    "handler": lambda fn: View("view").on("*")(fn),
}


@pytest.mark.parametrize("place", DECLARATIONS)
def test_a_generator_is_refused_where_a_call_would_not_run_it(place):
    for fn in (
        generator,
        async_generator,
        functools.partial(generator, 1),
        Generating(),
        Generating().__call__,
        contextlib.contextmanager(generator),
        contextlib.asynccontextmanager(async_generator),
    ):
        with pytest.raises(DefinitionError, match=f"{place}.* is a generator"):
            DECLARATIONS[place](fn)


def test_a_generator_may_give_items_or_be_consumed_by_its_decorator(app):
    def days(ctx) -> Iterator[date]:
        yield DAY

    @functools.wraps(days)
    def listed(ctx) -> Iterable[date]:
        return list(days(ctx))

    assert app.run(one_step(lambda ctx: ctx.item.year, each=days)).result() == [2026]
    assert app.run(one_step(listed, "listed")).result() == [DAY]
