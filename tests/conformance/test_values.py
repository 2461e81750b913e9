import dataclasses
import random
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any
from uuid import UUID

import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr

from orchestrator import InvalidInput, LimitExceeded, Permanent, Retry, Saga
from tests.helpers import saga_of


class Blob(BaseModel):
    default: bytes


class Rich(BaseModel):
    id: UUID
    aware: datetime
    naive: datetime
    raw: bytes
    blobs: list[Blob]
    price: Decimal
    huge: int
    text: str = Field(alias="Text")


@dataclasses.dataclass
class Point:
    x: float


class Reading(BaseModel):
    points: list[Point]


class Login(BaseModel):
    password: SecretStr


class Loose(BaseModel):
    extra: Any


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)
    at: datetime


RICH = Rich(
    id=UUID(int=7),
    aware=datetime(2026, 3, 1, 9, 0, 0, 1, tzinfo=UTC),
    naive=datetime(2026, 3, 1, 9),
    raw=b"\x00\xff",
    blobs=[Blob(default=b"\xfe")],
    price=Decimal("1.10"),
    huge=2**70,
    Text="NUL \0 é \U0001f69a",
)


def nested(levels):
    value = 1
    for _ in range(levels):
        value = [value]
    return value


def circular():
    value = []
    value.append(value)
    return value


def returning(value, annotation=Any, **options):
    """A saga whose step gives this value, and whose list of calls also notes an undo."""
    calls, saga = [], Saga("saga")

    @saga.step(**options)
    def give(ctx) -> annotation:
        calls.append("do")
        return value

    give.compensate(lambda ctx, result: calls.append(("undo", result)))
    return saga, calls


@pytest.mark.parametrize("restart", [False, True])
def test_the_next_step_gets_the_same_value(make_app, restart):
    seen, saga = [], Saga("saga", input=Rich)

    @saga.step
    def first(ctx) -> Rich:
        return ctx.input

    saga.step(lambda ctx: seen.append(ctx.result(first)), name="second", queue="later")
    app = make_app(saga)
    app.start(saga, RICH)
    app.work(until_idle=True, queues=["default"])
    (make_app(saga) if restart else app).drain()

    assert seen == [RICH]
    assert (str(seen[0].price), seen[0].naive.tzinfo) == ("1.10", None)


@pytest.mark.parametrize(
    "value", [{"a\0": "\0"}, 1e22, -0.0, 2**70, {"z": 1, "a": 2}, nested(100), "", False, []]
)
def test_plain_json_is_kept_exactly(make_app, value):
    run = make_app().run(saga_of(lambda ctx: ctx.input), value)
    status = make_app().get(run.id).status()

    assert repr(status.input) == repr(run.result()) == repr(value)
    assert status == run.replay()


REFUSED = [
    ({"a": ["ok", "\ud800"]}, Any, "field 'a.1' holds a lone surrogate"),
    ({"\udfff": 1}, Any, "lone surrogate"),
    (float("nan"), Any, "the value is NaN"),
    (float("inf"), float, "NaN or infinite"),
    (Reading(points=[Point(1), Point(float("-inf"))]), Reading, "field 'points.1.x' is NaN or infinite"),
    (Reading(points=[Point(float("nan"))]), Reading, "field 'points.0.x' is NaN"),
    (Login(password=SecretStr("hunter2")), Login, "field 'password' is a secret"),
    (Loose(extra=Decimal(1)), Loose, "field 'extra' is Decimal and would come back as str"),
    ({"pair": (1, 2)}, Any, "field 'pair' is tuple"),
    ({"counts": {1: 2}}, Any, "field 'counts.1' would be lost"),
    ({"file": object()}, Any, "field 'file' is object"),
    ({"n": 10**5_000}, Any, "field 'n' has more than"),
    (Point(1), Any, "is Point and would come back as dict"),
    (nested(101), Any, "more than 100 levels"),
    (nested(5_000), Any, "more than 100 levels"),
    (circular(), Any, "contains itself"),
]


@pytest.mark.parametrize(("value", "annotation", "message"), REFUSED, ids=[case[2] for case in REFUSED])
def test_what_would_not_come_back_equal_is_refused_by_field(app, value, annotation, message):
    with pytest.raises((InvalidInput, LimitExceeded), match=message):
        app.start(saga_of(lambda ctx: None, name="in", input=annotation), value)
    assert app.runs() == []

    saga, calls = returning(value, annotation)
    bad, good = app.start(saga), app.start(saga_of(lambda ctx: "fine", name="neighbour"))
    app.work(until_idle=True)

    assert message in bad.status().error.message
    assert (calls, good.result(0)) == (["do", ("undo", None)], "fine")
    assert "hunter2" not in str(app.events())


def test_a_result_of_the_wrong_type_is_refused(app):
    assert "field 'points'" in app.run(returning({"points": 3}, Reading)[0]).status().error.message


def test_a_strict_model_takes_json(app):
    assert (
        app.run(saga_of(lambda ctx: ctx.input.at.year, input=Strict), {"at": "2026-03-01T09:00"}).result()
        == 2026
    )


@pytest.mark.parametrize(("text", "problem"), [("a\0b", "NUL"), ("a\ud800", "lone surrogate")])
def test_ids_and_labels_that_no_column_can_hold_are_refused(app, text, problem):
    with pytest.raises(InvalidInput, match=f"The id holds a {problem}"):
        app.enqueue("task", id=text)
    with pytest.raises(InvalidInput, match=f"Label 'tenant' holds a {problem}"):
        app.enqueue("task", labels={"tenant": text})


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (Permanent("a\0b"), "a\0b"),
        (Permanent("a\ud800"), "a\\ud800"),
        (Permanent("x" * 10_000_000), "characters cut"),
        (Unprintable(), "could not be printed"),
        (SystemExit(3), "3"),
    ],
    ids=["nul", "surrogate", "huge", "unprintable", "exit"],
)
def test_recording_a_failure_never_fails(app, error, message):
    def fail(ctx):
        raise error

    status = app.run(saga_of(fail, retry=Retry(1))).status()

    assert (status.status, status.error.type) == ("compensated", type(error).__name__)
    assert message in status.error.message


def test_one_byte_too_much_fails_without_a_retry_and_is_undone(make_app):
    fits, too_much = ("x" * (4 * 1024 * 1024 - 2 + extra) for extra in (0, 1))
    saga, calls = returning(too_much)
    limited = make_app(max_result_bytes=4 * 1024 * 1024)

    assert make_app(max_result_bytes=4 * 1024 * 1024).run(returning(fits)[0]).result() == fits
    assert "4,194,305 bytes as JSON; the limit is 4,194,304" in limited.run(saga).status().error.message
    assert calls == ["do", ("undo", None)]
    assert make_app().run(saga).result() == too_much


def test_a_stored_result_that_no_longer_fits_escalates(make_app):
    def deploy(model, calls):
        saga = Saga("saga")

        @saga.step
        def reserve(ctx) -> model:
            return model(x=1)

        @saga.step(queue="later")
        def load(ctx):
            try:
                calls.append(ctx.result(reserve))
            except Exception:
                calls.append("swallowed")

        reserve.compensate(lambda ctx, _: calls.append("undo"))
        return make_app(saga)

    calls, old = [], deploy(Point, [])
    run = old.start("saga")
    old.work(until_idle=True, queues=["default"])
    deploy(dataclasses.make_dataclass("Point", [("x", float), ("depot", str)]), calls).drain()
    status = run.status()

    assert (status.status, calls) == ("escalated", [])
    assert "result of step 'reserve' does not fit its type: field 'depot'" in status.error.message


def test_a_stored_input_that_no_longer_fits_escalates_before_the_step_runs(make_app):
    calls = []
    run = make_app().start(saga_of(lambda ctx: None), {"y": 1})
    make_app(saga_of(lambda ctx: calls.append(1), input=Point)).drain()

    assert (run.status().status, calls) == ("escalated", [])
    assert "field 'x'" in run.status().error.message


def test_any_text_in_a_name_is_kept_exactly(app):
    awkward = ['"', "\\", "\\n", "a\nb\t\x01", "{a,b}", "NULL", "null", " ", "%s %(x)s $1 :x", "';--", "😀"]
    saga = Saga("".join(awkward))
    for name in awkward:
        saga.step(lambda ctx: ctx.input, name=name, queue=name)
    runs = [app.start(saga, name, id=name, labels={name: name}) for name in awkward]
    app.work(until_idle=True, name="".join(awkward))

    for name, run in zip(awkward, runs, strict=True):
        [status] = app.runs(labels={name: name}, saga=saga)
        assert (status.id, status.input, list(status.steps), status) == (name, name, awkward, run.replay())
        assert {(step.result, step.owner) for step in status.steps.values()} == {(name, "".join(awkward))}


def test_the_longest_names_fit_every_index_or_are_refused_alike(app):
    chance = random.Random(1)

    def noise(length):
        return "".join(chr(chance.randrange(0x20000, 0x2A000)) for _ in range(length))

    saga = Saga(noise(200))
    saga.step(lambda ctx: 1, name=noise(200), queue=noise(195))
    run = app.start(saga, id=noise(512), labels={noise(300): noise(300)})
    app.work(until_idle=True, name=noise(512), lease=0.5)

    assert run.result(0) == 1
    with pytest.raises(LimitExceeded, match=r"label .* 2,404 bytes together"):
        app.start(saga, labels={noise(300): noise(301)})
    with pytest.raises(LimitExceeded, match="its saga, queue"):
        app.start(saga_of(lambda ctx: 1, name=noise(400), queue=noise(400)))
