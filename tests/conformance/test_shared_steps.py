import pytest

from orchestrator import DefinitionError, Retry, Saga
from tests.helpers import declined, drained


@pytest.fixture
def calls():
    return []


@pytest.fixture
def book(calls):
    """A step of version 1."""

    def action(ctx) -> tuple[int, int]:
        calls.append("book")
        if ctx.attempt < 4:
            raise ConnectionError
        return 1, 2

    step = Saga("trip").step(action, name="book", queue="seats", retry=Retry(4, initial_delay=0))
    step.compensate(lambda ctx, result: calls.append(("cancel", result)))
    return step


def queues_of(run):
    return [event.data["queue"] for event in run.events() if event.type == "TaskClaimed"]


def test_a_later_version_takes_a_step_with_its_name_keywords_type_and_undo(app, book, calls):
    second = Saga("trip", version=2)
    second.step(book)
    second.step(lambda ctx: calls.append(ctx.result(book)), name="read")
    second.step(declined)

    run = drained(app, second)

    assert calls == [*["book"] * 4, (1, 2), ("cancel", (1, 2))]
    assert queues_of(run) == [*["seats"] * 4, "default", "default", "seats"]


def test_what_is_given_anew_wins_and_leaves_the_original_alone(app, book, calls):
    second, third = Saga("trip", version=2), Saga("trip", version=3)
    hold = second.step(book, name="hold", queue="holds", retry=Retry(1))
    hold.compensate(lambda ctx, result: calls.append("let go"))
    third.step(book, retry=Retry(1))

    assert queues_of(drained(app, second)) == ["holds", "holds"]
    assert queues_of(drained(app, third)) == ["seats", "seats"]
    assert calls == ["book", "let go", "book", ("cancel", None)]
    with pytest.raises(DefinitionError, match="'hold' already has a compensation"):
        hold.compensate(lambda ctx, result: None)


def test_a_step_keeps_only_the_order_that_it_was_given(app):
    first, second = Saga("trip"), Saga("trip", version=2)
    a, b = first.remote("a"), first.remote("b")
    c = first.remote("c", after=iter([a]))
    for step in (a, Saga("other").remote("new"), b, c):
        second.step(step)
    app.start(second)

    app.claim(worker="x").complete()
    claims = {claim.step: claim for claim in iter(lambda: app.claim(worker="x"), None)}
    assert claims.keys() == {"new", "c"}
    claims["new"].complete()
    assert app.claim(worker="x").step == "b"


def test_a_remote_step_keeps_its_outside_undo(app):
    second = Saga("trip", version=2)
    second.step(Saga("trip").remote("book", compensate=True))
    app.start(second)

    app.claim(worker="x").fail("no seats", permanent=True)

    assert app.claim(worker="x").compensation
