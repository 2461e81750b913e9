"""Code changes under open runs, and what `doctor APP` says of them beforehand."""

import pytest
from pydantic import BaseModel

from orchestrator import Saga
from orchestrator.app.doctor import examine
from tests.helpers import declined, drained, one_step


def release(calls, order="abc", names=None, undo="a", version=1, **options):
    saga = Saga("saga", version=version)
    for letter in order:

        def do(ctx, letter=letter):
            if letter == "b":
                ctx.wait_for("go")
            calls.append(f"{letter}{version}")
            return ctx.input and letter == "c" and declined(ctx)

        step = saga.step(do, name=(names or {}).get(letter, letter), **options.get(letter, {}))
        if letter in undo:
            step.compensate(lambda ctx, result, letter=letter: calls.append(f"undo {letter}"))
    return saga


def stuck(app):
    return [
        (each.detail, each.runs)
        for each in examine(app, with_code=True)
        if each.check == "runs" and each.runs
    ]


@pytest.mark.parametrize("change", [{"order": "cba"}, {"c": {"priority": 3}}])
def test_a_cosmetic_edit_or_a_reordering_goes_on_by_the_recorded_plan(make_app, change):
    calls = []
    run = drained(make_app(), release(calls), True)
    new = make_app(release(calls, **change))

    assert stuck(new) == []
    run.signal("go")
    new.drain()

    assert calls == ["a1", "b1", "c1", "undo a"]


@pytest.mark.parametrize(
    ("change", "lacked"),
    [
        ({"names": {"c": "renamed"}}, "step 'c'"),
        ({"undo": ""}, "the compensation of step 'a'"),
        ({"c": {"each": lambda ctx: [1]}}, "step 'c'"),
    ],
)
def test_a_renamed_step_or_a_removed_undo_waits_visibly_until_a_roll_back(make_app, change, lacked):
    calls = []
    old, new = make_app(), make_app(release(calls, **change))
    run = drained(old, release(calls), True)

    [(detail, ids)] = stuck(new)
    assert (lacked in detail, ids) == (True, [run.id])
    run.signal("go")
    new.work(until_idle=True)
    assert lacked in run.status().waiting_for
    assert [(queue.ready, queue.running) for queue in new.queues()] == [(1, 0)]
    old.drain()

    assert (calls, run.status().steps["c"].attempts) == (["a1", "b1", "c1", "undo a"], 1)


def test_doctor_fails_for_open_runs_that_lack_an_undo_which_the_code_now_has(make_app):
    old, new = release([]), release([], undo="ab")
    run = drained(make_app(), old)

    [(detail, ids)] = stuck(make_app(new))
    assert ("step 'b' now has a compensation" in detail, ids) == (True, [run.id])
    assert stuck(make_app(old, release([], undo="ab", version=2))) == []
    run.signal("go")
    make_app(new).drain()

    assert stuck(make_app(new)) == []


def test_doctor_fails_for_open_runs_that_would_not_undo_an_unfinished_step(make_app):
    def declare(unfinished):
        saga = Saga("saga")
        saga.step(lambda ctx: ctx.wait_for("go")).compensate(lambda ctx, result: None, unfinished=unfinished)
        return saga

    drained(make_app(), declare(False))

    assert "unfinished attempts" in stuck(make_app(declare(True)))[0][0]


def test_versions_run_side_by_side(make_app):
    calls = []
    one, two = release(calls), release(calls, version=2)
    old_run, both = drained(make_app(), one), make_app(one, two)
    assert "no version 1 of saga 'saga'" in stuck(make_app(two))[0][0]
    assert stuck(both) == []

    new_run = both.start("saga")
    for run in (old_run, new_run):
        run.signal("go")
    both.drain()

    assert calls == ["a1", "b1", "c1", "a2", "b2", "c2"]
    assert stuck(make_app(two)) == []


def test_doctor_finds_data_that_no_longer_fits_and_children_that_may_be_undone(make_app):
    class Order(BaseModel):
        sku: str

    part = Saga("part")
    part.step(lambda ctx: 1, name="work").compensate(lambda ctx, result: None)

    def manage(ctx):
        return ctx.call("part", part) and ctx.wait_for("go")

    app = make_app()
    run = drained(app, one_step(manage), {"item": "a"})

    found = stuck(make_app(one_step(manage, saga={"input": Order}), one_step(lambda ctx: 1, "part")))

    assert [ids for _, ids in found] == [[run.id], [app.runs(parent=run.id)[0].id]]
    assert ("'sku'" in found[0][0], "compensation of step 'work'" in found[1][0]) == (True, True)


def test_doctor_finds_items_that_no_longer_fit_and_the_hook_of_an_ended_run(make_app):
    def numbers(ctx) -> list[int]:
        return [1]

    hooked, app = one_step(lambda ctx: 1, "hooked"), make_app()
    hooked.on_end(lambda ctx, status: ctx.sleep("later", 3_600))
    runs = [
        drained(app, one_step(lambda ctx: ctx.wait_for("go"), each=lambda ctx: ["a"])),
        drained(app, hooked),
    ]

    found = stuck(make_app(one_step(lambda ctx: 1, each=numbers), one_step(lambda ctx: 1, "hooked")))

    assert [ids for _, ids in found] == [[run.id] for run in runs]
    assert ("stored item" in found[0][0], "hook 'on_end'" in found[1][0]) == (True, True)
