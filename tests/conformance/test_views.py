import pytest
from sqlalchemy import text

from orchestrator import DefinitionError, NotFound, Orchestrator, Refused, View
from tests.helpers import PATIENCE_S, drained, eventually, one_step, plant


@pytest.fixture
def seen(sql, engine):
    """A view that keeps each fact's value in a table. `before(value, session)` runs ahead of each row."""
    sql("CREATE TABLE seen (n INTEGER UNIQUE)")
    table = "seen" if engine.dialect.name == "sqlite" else f"{sql('SELECT current_schema()')[0][0]}.seen"
    view = View("seen")
    view.before, view.rows = lambda *_: None, lambda: [n for (n,) in sql("SELECT n FROM seen ORDER BY n")]

    @view.on("FactWritten", "Sold")
    def note(event, session):
        view.before(event.data["value"], session)
        session.execute(text(f"INSERT INTO {table} VALUES (:n)"), {"n": event.data["value"]})

    view.reset(lambda session: session.execute(text(f"DELETE FROM {table}")))
    return view


def put(app, *values):
    app.facts.put_many({str(each): each for each in values}, expect=dict.fromkeys(map(str, values), 0))


def test_a_view_reads_engine_and_domain_events_once_and_can_be_rebuilt(make_app, seen):
    app, operator = make_app(views=[seen]), make_app()
    put(app, 1, 2)
    drained(app, one_step(lambda ctx: [ctx.emit("Sold", {"value": 3}), ctx.emit("Other", {"value": 4})]))
    make_app(views=[seen]).drain()
    assert (seen.rows(), [(each.name, each.lag) for each in operator.views()]) == ([1, 2, 3], [("seen", 0)])

    operator.view("seen").rebuild()
    assert operator.view("seen").status().lag == app.events()[-1].position
    assert (app.view(seen).catch_up().lag, seen.rows()) == (0, [1, 2, 3])
    operator.view("seen").remove()
    with pytest.raises(NotFound, match="no view"):
        operator.view("seen")


def test_the_checkpoint_follows_what_was_read_and_the_lag_shows(make_app, seen, clock):
    app = make_app(views=[seen])
    app.start_many(one_step(lambda ctx: None), range(3_100))
    clock.tick(7)
    behind = app.view(seen).status()
    assert (behind.state, behind.position, behind.lag, behind.lag_seconds) == ("idle", 0, 6_201, 7)
    assert (app.view(seen).catch_up().position, seen.rows()) == (6_201, [])

    put(app, 1)
    assert (app.view(seen).catch_up().lag, seen.rows()) == (0, [1])


@pytest.mark.parametrize("fault", ["raises", "breaks a constraint", "cannot be read"])
def test_a_view_stops_right_before_its_fault_and_all_else_goes_on(make_app, seen, sql, fault):
    other, positions = View("other"), []
    other.on("RunEnded")(lambda event, session: positions.append(event.position))
    app = make_app(views=[seen, other])
    put(app, 1, 2)
    if fault == "cannot be read":
        plant(sql, "fact:3", 1, "FactWritten")
    else:
        app.facts.put("3", 3 if fault == "raises" else 2, expected_version=0)
        seen.before = lambda value, session: 1 / (value - 3)
    put(app, 4)
    run = drained(app, one_step(lambda ctx: "done"))

    status = app.view(seen).status()
    assert (status.state, status.position, seen.rows(), "fact:3" in status.error) == (
        "stopped",
        2,
        [1, 2],
        True,
    )
    assert (run.result(0), len(positions)) == ("done", 1)
    with pytest.raises(Refused, match="stopped at position 2"):
        app.view(seen).wait(timeout=PATIENCE_S)
    if fault == "raises":
        seen.before = lambda *_: None
        assert (app.view(seen).catch_up().error, seen.rows()) == (None, [1, 2, 3, 4])


@pytest.mark.parametrize("habit", ["commit", "rollback", "close", "rollback commit"])
def test_a_handler_that_ends_its_session_loses_no_earlier_row(make_app, seen, habit):
    seen.before = lambda value, session: value % 2 and [getattr(session, call)() for call in habit.split()]
    seen.on("FactWritten")(lambda event, session: seen.before(event.data["value"], session))
    app = make_app(views=[seen])
    put(app, *range(6))

    assert (app.view(seen).catch_up().error, seen.rows()) == (None, list(range(6)))


def test_one_worker_runs_a_view_and_another_takes_over(make_app, seen):
    first, second = make_app(views=[seen]), make_app(views=[seen])
    with first.worker(name="first", lease=600) as leader:
        eventually(lambda: first.view(seen).status().owner)
        with second.worker(name="second", lease=600):
            put(first, 1)
            assert (second.view(seen).wait(timeout=PATIENCE_S).owner, seen.rows()) == ("first", [1])
            with pytest.raises(Refused, match="'first' still runs"):
                second.view(seen).remove()
            leader.__exit__()
            put(first, 2)
            assert (first.view(seen).wait(timeout=PATIENCE_S).owner, seen.rows()) == ("second", [1, 2])


def test_a_page_of_large_events_is_cut_by_their_size(make_app, monkeypatch):
    monkeypatch.setattr("orchestrator.store.log_scans.MAX_BYTES", 2_500)
    view, sessions = View("large"), []
    view.on("*")(lambda event, session: sessions.append(session))
    app = make_app(views=[view])
    for version, size in enumerate([1_000, 1_000, 5_000, 1_000]):
        app.facts.put("k", "x" * size, expected_version=version)
    app.view(view).catch_up()

    assert (len(sessions), len(set(sessions[1:]))) == (4, 3)
    for doubling in (app.view(view).rebuild, app.view(view).remove):
        with pytest.raises(Refused, match="no reset"):
            doubling()
    with pytest.raises(TimeoutError, match="No worker is running it"):
        app.view(view).wait(99, timeout=0.01)


@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_view_that_cannot_work_is_refused(backend):
    async def later(event, session): ...

    for words, declare in {
        "takes event types": lambda: View("v").on(later),
        "is no type": lambda: View("v").on("Fact*"),
        "a generator": lambda: View("v").on("X")(lambda event, session: (yield)),
        "plain function": lambda: View("v").on("X")(later),
        r"fn\(event, session\)": lambda: View("v").on("X")(lambda event: None),
        "Two views": lambda: Orchestrator(views=[View("v"), View("v")]),
    }.items():
        with pytest.raises(DefinitionError, match=words):
            declare()
