"""Streams, questions and budgets survive compaction, a rebuild, and an export, which refuses forged ones."""

import io

import pytest

from orchestrator import InvalidInput, Orchestrator, Refused, Retry, Saga, workflow
from orchestrator.rules.budgets import Spend
from tests.fuzz.exports import parsed, sealed
from tests.helpers import drained
from tests.maintenance import sample_agents
from tests.maintenance.sample_agents import OUTPUT, SAGAS, SPENT, council, heard, output_of
from tests.maintenance.sample_database import rows, statuses


def export_of(app, **options):
    app.export(out := io.BytesIO(), **options)
    return out.getvalue()


def test_a_compacted_run_keeps_its_stream_its_answers_and_its_sums(make_app, small_batches, sql):
    sample_agents.populate(app := make_app(*SAGAS))
    run = app.get("published")
    before, chunks, explained = statuses(app), list(run.stream()), run.explain()
    asked = next(each.version for each in run.events() if each.data.get("question"))

    assert app.compact(0).runs == 3

    assert (statuses(app), run.explain()) == (before, explained)
    assert [each.value for each in run.stream(after=chunks[0].cursor)] == OUTPUT[1:]
    with pytest.raises(Refused, match="already been answered by 'ana'"):
        app.question(f"published@q{asked}").answer(False, by="ben")
    stored = rows(sql)
    sql("UPDATE orchestrator_runs SET spent = NULL, budget = NULL")
    sql("DELETE FROM orchestrator_tasks")
    assert "has budget None" in str(app.verify().faults)
    assert app.rebuild().faults == [] and rows(sql) == stored
    sample_agents.finish(app)


@pytest.mark.parametrize("is_compacted", [False, True])
@pytest.mark.parametrize("only", [None, "one run"])
def test_an_export_carries_them(make_app, is_compacted, only):
    with Orchestrator("source.db", sagas=SAGAS) as source:
        sample_agents.populate(source)
        if is_compacted:
            source.compact(0)
        children = [source.runs(parent=name)[0].id for name in ("published", "reviewed")]
        exports = [export_of(source, run=each) for each in (children if only else [None])]
        before = statuses(source), [each.id for each in source.questions()]
    app = make_app(*SAGAS)

    for each in exports:
        app.import_(io.BytesIO(each))

    assert (statuses(app), [each.id for each in app.questions()]) == before
    sample_agents.finish(app)


@pytest.mark.parametrize("compacted", ["neither", "the parent", "both"])
def test_spending_from_a_lost_claim_counts_after_the_runs_have_ended(make_app, clock, compacted):
    child = Saga("child")
    child.remote("think", queue="agents", retry=Retry(2, initial_delay=0))
    parent = workflow(lambda ctx: [ctx.stream().write("hi"), ctx.spawn(child, detach=True).id], name="parent")
    app = make_app(child, parent)
    run = app.start(parent, budget={"tokens": 5})
    app.drain()
    app.claim("agents", worker="ana")
    [lost] = app.events(type="TaskClaimed", worker="ana")
    if compacted == "the parent":
        assert app.compact(0).runs == 1
    clock.tick(31)
    app.claim("agents", worker="ben").complete()
    app.drain()
    if compacted == "both":
        assert app.compact(0).runs == 2

    late = Spend(lost.data["task"], lost.data["fence"], "late", {"tokens": 7})
    app._runtime.engine.commit(lambda own: own.execute(own.get(lost.stream), late, "ana"))

    for _ in range(2):
        assert [(each.status, each.spent) for each in app.runs()] == [("completed", {"tokens": 7})] * 2
        assert app.verify().faults == [] and output_of(run) == ["hi"]
        assert str(run.explain()).splitlines()[1] == "It and its descendants have spent 7 of 5 tokens."
        for only in (None, run.id):
            with Orchestrator(":memory:") as copy:
                copy.import_(io.BytesIO(export_of(app, run=only)))
                assert statuses(copy) == statuses(app)
        app.compact(0)
    assert len(app.events(type=["Spent", "DescendantSpent"])) == 0


@pytest.mark.parametrize("backend", ["sqlite"])
def test_spending_that_comes_after_its_run_has_continued_as_new_is_exported_as_the_runs_own(make_app):
    saga = workflow(lambda ctx, left: left and ctx.continue_as_new(left - 1), name="rounds")
    run = drained(app := make_app(saga), saga, 1)
    first = app.events(type="TaskClaimed")[0]
    late = Spend(first.data["task"], first.data["fence"], "late", {"tokens": 7})
    app._runtime.engine.commit(lambda own: own.execute(own.get(first.stream), late, "ana"))

    with Orchestrator(":memory:") as copy:
        copy.import_(io.BytesIO(export_of(app)))
        assert "It has spent 7 tokens." in str(copy.get(run.id).explain())


@pytest.fixture(scope="module")
def exported():
    with Orchestrator(":memory:", sagas=SAGAS) as source:
        sample_agents.populate(source)
        return export_of(source, run="published")


def lineage(**changes):
    return lambda data: data.get("lineage", {}).get("after") and (data["lineage"].update(changes) or True)


def setting(**changes):
    return lambda data: data.update(changes) or True


@pytest.mark.parametrize(
    ("kind", "forge", "message"),
    [
        ("RunStarted", lineage(after=[["first", "somebody else's"]]), "which runs the child comes after"),
        ("RunStarted", lineage(has_budget=False), "whether a budget limits the child"),
        ("RunStarted", setting(budget={"tokens": -1}), "budget is out of range"),
        ("DescendantSpent", setting(amounts={"dollars": 0.05}), "disagree on what they have spent"),
        ("DescendantSpent", setting(amounts={"dollars": 0.1, "gold": 1}), "have spent of 'gold'"),
        ("Spent", setting(amounts={"tokens": -10}), "amounts is out of range"),
        ("Spent", setting(fence=99), "does not follow"),
        ("ChunksWritten", setting(fence=99), "does not follow"),
        ("ChunksWritten", setting(values=[]), "does not follow"),
        ("ChunksRetracted", setting(count=2), "does not follow"),
        ("ChunksRetracted", setting(since=1), "does not follow"),
        ("WaitStarted", lambda data: data.pop("question", None), "does not follow"),
        (
            "WaitStarted",
            lambda data: "question" in data and not data["question"].update(answer_schema={"type": 5}),
            "JSON Schema",
        ),
        ("WaitEnded", lambda data: data.pop("answer", None), "does not follow"),
        (
            "WaitEnded",
            lambda data: "answer" in data and not data["answer"].update(by="eve"),
            "does not follow",
        ),
    ],
)
@pytest.mark.parametrize("backend", ["sqlite"])
def test_a_forged_event_is_refused(exported, kind, forge, message):
    header, events, files = parsed(exported)
    assert any(forge(each["data"]) for each in events if each["type"] == kind)

    with Orchestrator(":memory:") as app, pytest.raises(InvalidInput, match=message):
        app.import_(io.BytesIO(sealed(header, events, files)))


@pytest.mark.parametrize("backend", ["sqlite"])
def test_the_same_export_passes_if_nothing_is_forged(exported, make_app):
    (app := make_app()).import_(io.BytesIO(sealed(*parsed(exported))))

    assert app.get("published").status().spent == SPENT


@pytest.mark.parametrize("was", ["due", "called", "called and compacted"])
def test_the_hook_of_an_escalated_decision_is_called_once_after_an_import(make_app, clock, monkeypatch, was):
    with Orchestrator("source.db", sagas=[council]) as source, monkeypatch.context() as patch:
        if was == "due":
            # This is how a worker leaves the hook in the outbox when it finds the opener locked.
            patch.setattr("orchestrator.coordination.decisions.escalation_hooks.report", lambda *_: None)
        drained(source, council, 60)
        clock.tick(61)
        heard.clear()
        source.drain()
        if was.endswith("compacted"):
            assert source.compact(0).runs == 1
        content = export_of(source)
    app = make_app(council)

    app.import_(io.BytesIO(content))
    app.drain()

    assert heard == ["Undecided"]


def test_a_rebuild_calls_a_hook_that_is_due_and_no_other(make_app, clock, monkeypatch, sql):
    app = make_app(council)
    with monkeypatch.context() as patch:
        patch.setattr("orchestrator.coordination.decisions.escalation_hooks.report", lambda *_: None)
        drained(app, council, 60)
        clock.tick(61)
        app.drain()
    heard.clear()

    for _ in range(2):
        sql("DELETE FROM orchestrator_decisions")
        assert app.rebuild().repaired == 1
        app.drain()
        app.compact(0)

    assert heard == ["Undecided"]
