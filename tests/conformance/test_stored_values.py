"""A stored value comes back behaving as it did, whatever time has passed and whichever code reads it."""

import dataclasses
from collections import deque
from datetime import UTC, date, datetime, time, timedelta, timezone
from typing import Annotated, NamedTuple
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import pytest
from dateutil import tz
from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    FutureDatetime,
    RootModel,
    create_model,
    field_serializer,
    field_validator,
    model_serializer,
    model_validator,
)
from sqlmodel import SQLModel
from typing_extensions import TypedDict

from orchestrator import Conflict, InvalidInput, Saga
from orchestrator.app.doctor import examine
from orchestrator.saga.codec import Codec
from tests.helpers import declined, drained, one_step

BERLIN = ZoneInfo("Europe/Berlin")
MORNING = datetime(2027, 3, 27, 9, tzinfo=BERLIN)


class Patch(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", strict=True)
    name: str | None = None
    email: str | None = None
    key: UUID = Field(default_factory=uuid4)


class RowPatch(SQLModel):
    name: str | None = None
    at: datetime | None = None


def back(value, annotation=None):
    codec = Codec(annotation or type(value), "It")
    return codec.decode(codec.store(value, "It", 10_000), "It")


def test_a_patch_keeps_its_unset_fields_wherever_it_is_stored(make_app):
    patch, seen, saga = Patch(name="b"), [], Saga("saga", input=Patch)

    @saga.step
    def first(ctx) -> list[Patch]:
        kept = ctx.checkpoint("kept", lambda: ctx.input, type=Patch)
        more = ctx.wait_for("more", type=Patch)
        ctx.facts.put("patch", ctx.input, expected_version=0)
        return [kept, more, ctx.facts.get("patch").value]

    saga.step(lambda ctx: seen.append(ctx.item), name="second", each=lambda ctx: ctx.result(first))
    run = drained(make_app(saga, facts={"patch": Patch}), saga, patch)
    run.signal("more", patch)
    make_app(saga, facts={"patch": Patch}).drain()

    assert [(each.model_dump(exclude_unset=True), each.key) for each in seen] == [
        ({"name": "b"}, patch.key)
    ] * 3


def test_readers_without_the_type_get_every_field_and_no_notes(app):
    patch, whole = RowPatch(at=MORNING), {"name": None, "at": "2027-03-27T09:00:00+01:00"}
    saga = Saga("saga", input=RowPatch)

    @saga.step
    def first(ctx) -> RowPatch:
        ctx.emit("Patched", ctx.input)
        assert ctx.wait_for("go") == whole
        ctx.checkpoint("kept", lambda: ctx.input, type=RowPatch)
        assert ctx.checkpoints == {"kept": whole}
        return ctx.input

    saga.remote("second", queue="agents")
    run = drained(app, saga, patch)
    run.signal("go", patch)
    app.drain()
    claim = app.claim("agents", worker="agent")
    status = run.status()

    assert (status.input, status.steps["first"].result, status) == (whole, whole, run.replay())
    assert (claim.input, claim.results) == (whole, {"first": whole})
    assert [event.data for event in run.events() if event.type == "Patched"] == [whole]


def test_a_stored_input_starts_a_run_like_the_first(app):
    saga = one_step(
        lambda ctx: [*ctx.input.model_fields_set, str(ctx.input.at.tzinfo)], saga={"input": RowPatch}
    )
    stored = app.run(saga, RowPatch(at=MORNING)).events()[0].data["input"]

    assert stored == {
        "name": None,
        "at": "2027-03-27T09:00:00+01:00[_zone=Europe/Berlin]",
        "__unset__": ["name"],
    }
    assert app.run(saga, stored).result() == ["at", "Europe/Berlin"]


def test_a_default_that_a_deploy_changes_stays_as_it_was_for_an_open_run(make_app):
    old, new = (create_model("Order", currency=(str, default)) for default in ("EUR", "USD"))
    run = make_app().start(one_step(lambda ctx: None, saga={"input": old}), old())
    make_app(one_step(lambda ctx: ctx.input.currency, saga={"input": new})).drain()

    assert run.result() == "EUR"


TIMES = [
    MORNING,
    datetime(2027, 10, 31, 2, 30, tzinfo=BERLIN),
    datetime(2027, 10, 31, 2, 30, tzinfo=BERLIN, fold=1),
    datetime(2027, 3, 28, 2, 30, tzinfo=BERLIN),
    datetime(2027, 10, 31, 2, 30, fold=1),
    datetime(2027, 1, 1, tzinfo=ZoneInfo("Etc/GMT+5")),
    datetime.min,
    datetime.max,
    datetime.min.replace(tzinfo=BERLIN),
    datetime.max.replace(tzinfo=timezone(timedelta(hours=-14))),
    datetime(2027, 1, 1, tzinfo=timezone(timedelta(seconds=-31, microseconds=5))),
    datetime(2027, 1, 1, tzinfo=timezone(timedelta(days=1, microseconds=-1))),
    time(9, tzinfo=BERLIN),
    time(2, 30, fold=1),
    time.max.replace(tzinfo=timezone(timedelta(seconds=31))),
    date.min,
    date.max,
    timedelta.min,
    timedelta.max,
    -timedelta.resolution,
]


def behaviour(value):
    zone = getattr(value, "tzinfo", None)
    return str(value), getattr(value, "fold", None), zone if isinstance(zone, ZoneInfo) else None


def test_every_valid_time_comes_back_with_its_zone_and_fold(app):
    for number, value in enumerate(TIMES):
        saga = Saga(f"saga {number}", input=type(value))

        @saga.step
        def echo(ctx) -> type(value):
            return ctx.input

        assert behaviour(app.run(saga, value).result()) == behaviour(value)


@pytest.mark.parametrize("value", [*TIMES, pytest.param(Patch(email=None), id="patch")], ids=repr)
def test_it_does_not_matter_where_a_value_is_nested(value):
    kind = type(value)
    look = (lambda patch: (patch, patch.model_fields_set)) if kind is Patch else behaviour
    pair = NamedTuple("pair", [("it", kind)])  # noqa: UP014
    frozen = dataclasses.make_dataclass("frozen", [("it", kind)], frozen=True, slots=True)
    model = create_model("model", it=(kind | None, Field(None, alias="It")))
    nests = [
        (list[kind], [value], lambda it: it[0]),
        (tuple[int, kind], (1, value), lambda it: it[1]),
        (deque[kind], deque([value]), lambda it: it[0]),
        (frozenset[kind], frozenset([value]), lambda it: next(iter(it))),
        (dict[int, list[kind]], {1: [], 2: [value]}, lambda it: it[2][0]),
        (TypedDict("typed", {"a": int, "it": kind}), {"it": value, "a": 1}, lambda it: it["it"]),
        (pair, pair(value), lambda it: it.it),
        (set[frozen], {frozen(value)}, lambda it: it.pop().it),
        (model, model(It=value), lambda it: it.it),
        (RootModel[list[kind]], RootModel[list[kind]]([value]), lambda it: it.root[0]),
    ]
    if kind is not Patch:
        nests.append((dict[kind, int], {value: 1}, lambda it: next(iter(it))))

    for annotation, nest, inner in nests:
        assert look(inner(back(nest, annotation))) == look(value), annotation


def test_a_zone_of_dateutil_keeps_its_rules():
    twice = datetime(2027, 10, 31, 2, 30, fold=1, tzinfo=tz.gettz("Europe/Berlin"))

    assert behaviour(back(twice)) == ("2027-10-31 02:30:00+01:00", 1, BERLIN)


def test_serializers_and_validators_see_no_notes():
    class Meeting(BaseModel):
        at: datetime
        title: str
        room: str = None
        email: str | None = None

        write = field_serializer("at")(lambda at: at.isoformat())
        read = field_validator("at", mode="before")(
            lambda at: datetime.fromisoformat(at) if isinstance(at, str) else at
        )
        lower = field_validator("email")(lambda email: email.lower())

    meeting = back(Meeting(at=MORNING, title="09:00:00[_fold=1]"))

    assert (meeting.at.tzinfo, meeting.title) == (BERLIN, "09:00:00[_fold=1]")
    assert meeting.model_fields_set == {"at", "title"}


def test_a_set_is_stored_in_order():
    assert Codec(set[str], "It").encode(set("hgfedcba"), "It", 100) == list("abcdefgh")
    assert Codec(set[int], "It").encode({16, 8, -1, 100}, "It", 100) == [-1, 8, 16, 100]


def test_a_value_without_notes_loads_with_every_field_set():
    patch = Codec(RowPatch, "It").decode({"name": None, "at": "2027-03-27T09:00:00+01:00"}, "It")

    assert (patch.model_fields_set, patch.at.isoformat()) == ({"name", "at"}, MORNING.isoformat())


class Order(BaseModel):
    discount: int = 0
    note: str = ""


class Renamed(BaseModel):
    rebate: int = 0
    note: str = ""


class RenamedRow(SQLModel):
    rebate: int = 0
    note: str = ""


class Aliased(BaseModel):
    rebate: int = Field(0, validation_alias="discount")
    note: str = ""


class Migrated(Renamed):
    @model_validator(mode="before")
    @classmethod
    def rename(cls, data):
        return {"rebate" if key == "discount" else key: each for key, each in data.items()}


class WithoutNote(BaseModel):
    discount: int = 0


def deploy(make_app, model, field="rebate"):
    saga = one_step(
        lambda ctx: getattr(ctx.input["orders"][0], field), saga={"input": dict[str, list[model]]}
    )
    return make_app(saga), saga


def faults_of(app):
    return [each.detail for each in examine(app, with_code=True) if each.check == "runs" and each.runs]


@pytest.mark.parametrize(
    "model",
    [
        Renamed,
        RenamedRow,
        dataclasses.make_dataclass("Order", [("rebate", int, 0), ("note", str, "")]),
        TypedDict("Order", {"rebate": int, "note": str}, total=False),
    ],
)
def test_a_field_that_the_type_would_drop_fails_doctor_and_escalates(make_app, model):
    old, saga = deploy(make_app, Order)
    run = old.start(saga, {"orders": [Order(discount=30)]})
    new, _ = deploy(make_app, model)

    [fault] = faults_of(new)
    new.drain()

    assert run.status().status == "escalated"
    for message in (fault, run.status().error.message):
        assert "would drop field 'orders.0.discount'." in message


@pytest.mark.parametrize(
    ("model", "field"), [(Aliased, "rebate"), (Migrated, "rebate"), (WithoutNote, "discount")]
)
def test_a_field_that_is_carried_over_or_was_never_set_is_no_loss(make_app, model, field):
    old, saga = deploy(make_app, Order)
    run = old.start(saga, {"orders": [Order(discount=30)]})
    new, _ = deploy(make_app, model, field)

    assert faults_of(new) == []
    new.drain()
    assert run.result() == 30


def test_keys_that_a_serializer_or_a_sender_adds_are_no_loss():
    class Tagged(BaseModel):
        n: int = 0

        @model_serializer(mode="wrap")
        def tag(self, write):
            return write(self) | {"kind": "tagged"}

    assert back(Tagged()) == Tagged()
    assert Codec(Order, "It").decode_foreign({"discount": 1, "other": 2}, "It") == Order(discount=1)


def ahead(moment):
    if moment <= datetime.now(UTC):
        raise ValueError("it must be in the future")
    return moment


class ByType(BaseModel):
    at: FutureDatetime


class ByField(BaseModel):
    at: Annotated[datetime, AfterValidator(ahead)]


class ByModel(SQLModel):
    at: datetime

    @model_validator(mode="after")
    def check(self):
        ahead(self.at)
        return self


@dataclasses.dataclass
class ByPostInit:
    at: datetime

    def __post_init__(self):
        ahead(self.at)


@pytest.mark.parametrize("model", [ByField, ByModel, ByPostInit])
def test_a_validator_of_the_moment_blocks_no_step_undo_or_repeat(clock, make_app, model):
    at, undone, saga = datetime(2026, 3, 1, 10, tzinfo=UTC), [], Saga("saga", input=model)

    @saga.step
    def book(ctx) -> model:
        ctx.sleep("until then", 7_200)
        return ctx.input

    book.compensate(lambda ctx, result: undone.append((ctx.input.at, result.at)))
    saga.step(declined)
    app, given = make_app(saga), model(at=at)
    run = drained(app, saga, given, id="trip")
    clock.tick(7_201)

    assert faults_of(app) == []
    app.drain()
    assert (run.status().status, undone) == ("compensated", [(at, at)])
    for repeat in (given, {"at": at.isoformat()}):
        assert app.start(saga, repeat, id="trip").id == "trip"
    for value, run_id in ((given, "new"), ({"at": "2026-03-01T10:30:00Z"}, "trip")):
        with pytest.raises(InvalidInput, match="in the future"):
            app.start(saga, value, id=run_id)


def test_a_stored_time_may_have_passed_but_must_still_be_a_time():
    codec = Codec(ByType, "It")

    assert codec.decode({"at": "2001-01-01T00:00:00Z"}, "It").at.year == 2001
    assert codec.is_same_input({"at": datetime(2001, 1, 1, tzinfo=UTC)}, {"at": "2001-01-01T00:00:00Z"})
    assert codec.decode_foreign({"at": "2001-01-01T00:00:00Z"}, "It", again=True).at.year == 2001
    with pytest.raises(InvalidInput, match="in the future"):
        codec.decode_foreign({"at": "2001-01-01T00:00:00Z"}, "It")
    with pytest.raises(InvalidInput, match="field 'at'"):
        codec.decode({"at": "soon"}, "It")


def test_a_result_that_nothing_has_validated_must_pass_its_validators():
    with pytest.raises(InvalidInput, match="in the future"):
        Codec(Annotated[datetime, AfterValidator(ahead)], "It").encode(
            datetime(2001, 1, 1, tzinfo=UTC), "It", 99
        )


def test_a_repeated_start_may_have_a_new_default(app):
    saga = one_step(lambda ctx: None, saga={"input": Patch})
    first = app.start(saga, Patch(name="a"), id="run").status().input

    assert app.start(saga, Patch(name="a"), id="run").status().input == first
    for other in (Patch(name="b"), Patch(name="a", key=uuid4())):
        with pytest.raises(Conflict):
            app.start(saga, other, id="run")
