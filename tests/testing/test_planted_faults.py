"""Faults that `prove` must find, each with the shortest story."""

import itertools

import pytest

from orchestrator import Permanent, Retry, Saga
from tests.testing.fake_services import World, faults_in, scenario_in


def test_a_step_that_is_not_idempotent():
    world, serial = World("abc"), itertools.count()
    saga = world.saga("a")

    @saga.step
    def b(ctx):
        world.held[ctx.idempotency_key, next(serial)] = "b"

    world.sound_step(saga, "c")

    message = world.failure(saga)

    assert faults_in(message) == ["The worker of step 'b' dies after its effect, before that is recorded."]
    assert "The run is completed, and check raises AssertionError" in message
    assert "The lease on step 'b' expired" in message


def test_a_step_that_raises_when_it_runs_again_though_the_undo_is_clean():
    world, saga = World("a"), Saga("shop")

    def insert(ctx):
        assert ctx.idempotency_key not in world.held
        world.take(ctx)

    saga.step(insert, name="a").compensate(world.give_back)

    message = world.failure(saga)

    assert scenario_in(message) == "shop: dies a"
    assert "Step 'a' had succeeded, and cannot run twice:\nTraceback" in message


@pytest.mark.parametrize("names", [("net", "vm"), ("vm", "net")])
def test_an_undo_that_raises_until_another_has_run(names):
    world, saga = World(names), Saga("shop")

    def undo(ctx, result):
        assert ctx.step == "vm" or "vm" not in world.held.values()
        world.give_back(ctx, result)

    for name in names:
        saga.step(world.take, name=name, after=[]).compensate(undo)

    message = world.failure(saga)

    assert scenario_in(message).endswith(", last undo:vm")
    assert "The compensation of step 'net' fails by itself on every attempt" in message


@pytest.mark.parametrize("missing", "abc")
def test_a_missing_undo(missing):
    world, saga = World("abc"), Saga("shop")
    for name in "abc":
        saga.step(world.take, name=name) if name == missing else world.sound_step(saga, name)

    assert faults_in(world.failure(saga)) == [f"Step '{missing}' fails on every attempt, after its effect."]


@pytest.mark.parametrize("how", ["raises", "pays twice"])
def test_an_undo_that_cannot_run_twice(how):
    world = World("ab")
    saga = world.saga("a")

    @saga.step(world.take, name="b").compensate(unfinished=False)
    def undo(ctx, result):
        if how == "raises":
            del world.held[result]
        elif world.held.pop(result, None) is None:
            world.held["refund"] = "twice"

    def check(status):
        # Without `unfinished`, a step that failed after its effect is knowingly left as it is.
        if status.steps["b"].result:
            world.check(status)

    message = world.failure(saga, check=check)

    assert faults_in(message) == [
        "The run is cancelled during step 'b'.",
        "The worker of the compensation of step 'b' dies after its effect, before that is recorded.",
    ]
    assert ("had succeeded, and cannot run twice" in message and "KeyError" in message) == (how == "raises")


@pytest.mark.parametrize(
    ("undo", "story"),
    [
        (lambda held, result: held.pop(result.lower(), None), "before"),
        (lambda held, result: held.pop(result, None), "after"),
    ],
)
def test_an_undo_that_needs_a_result_that_never_came(undo, story):
    world = World("ab")
    saga = world.saga("a")
    saga.step(world.take, name="b").compensate(lambda ctx, result: undo(world.held, result))

    assert faults_in(world.failure(saga)) == [f"Step 'b' fails on every attempt, {story} its effect."]


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations("abc", 2)))
def test_undos_that_depend_on_an_order_that_the_graph_does_not_give(first, second):
    world, saga, undone = World("abcz"), Saga("shop"), []
    for name in "abc":
        saga.step(world.take, name=name, after=[]).compensate(lambda ctx, result: undone.append(ctx.step))
    world.sound_step(saga, "z", after=list("abc"))

    def check(status):
        assert not undone or undone.index(first) < undone.index(second)

    message = world.failure(saga, check=check, reset=undone.clear)

    assert len(faults_in(message)) == 1 + (first < second)
    assert ("finishes in another order" in message) == (first < second)


def test_steps_that_depend_on_an_order_that_the_graph_does_not_give():
    world = World("ab")
    saga = world.saga("ab", after=[])

    def check(status):
        if all(step.attempts == 1 for step in status.steps.values()) and status.status == "completed":
            assert list(world.held.values()) == ["a", "b"]

    assert scenario_in(world.failure(saga, check=check)) == "shop: last a"


def test_an_undo_that_takes_a_late_effect_for_one_that_it_has_undone():
    world, saga, undone = World("a"), Saga("shop"), set()

    @saga.step(world.take, name="a").compensate
    def undo(ctx, result):
        if ctx.forward_key not in undone:
            world.give_back(ctx, result)
            undone.add(ctx.forward_key)

    message = world.failure(saga)

    assert scenario_in(message) == "shop: late a"
    assert message.index("ended as cancelled") < message.index("too late") < message.index("was reopened")


def test_an_effect_that_a_checkpoint_does_not_make_safe_to_repeat():
    world, saga, sent = World(""), Saga("shop"), []
    saga.step(lambda ctx: ctx.checkpoint("mail", lambda: sent.append(1)), name="a")

    message = world.failure(saga, check=lambda status: len(sent) <= 1, reset=sent.clear)

    assert faults_in(message) == [
        "The worker of checkpoint 'mail' of step 'a' dies after its effect, before that is recorded."
    ]
    assert "check returns False" in message


def test_a_fault_in_a_childs_item():
    world, parent, child = World("ii"), Saga("shop"), Saga("part of it")
    parent.step(lambda ctx: ctx.call(f"of {ctx.run_id}", child), name="a, b")
    items = child.step(world.take, name="i", each=lambda ctx: [0, 1])
    items.compensate(lambda ctx, result: ctx.item or world.give_back(ctx, result))

    message = world.failure(parent, check=lambda status: status.status == "completed" or not world.held)

    assert scenario_in(message).startswith("shop: ")
    assert "in child saga 'part of it'" in faults_in(message)[0]


def test_a_fault_that_takes_two():
    world, saga = World(""), Saga("shop")
    for name in "abc":
        saga.step(lambda ctx: ctx.attempt, name=name)

    message = world.failure(saga, check=lambda status: [status.steps[each].result for each in "ac"] != [2, 2])

    assert scenario_in(message) == "shop: dies a, dies c"


@pytest.mark.parametrize("ending", ["waits", "is refused at a checkpoint", "is refused at a write"])
@pytest.mark.parametrize("is_sound", [True, False])
def test_a_late_effect_with_no_result_is_undone_again(ending, is_sound):
    world, saga, undone = World("a"), Saga("shop"), set()
    step = {
        "waits": lambda ctx: [world.take(ctx), ctx.sleep("rest", 60)],
        "is refused at a checkpoint": lambda ctx: ctx.checkpoint("take", lambda: world.take(ctx)),
        "is refused at a write": lambda ctx: [world.take(ctx), ctx.facts.update("n", lambda _: 1)][0],
    }[ending]

    @saga.step(step, name="a").compensate
    def undo(ctx, result):
        if is_sound or ctx.forward_key not in undone:
            world.give_back(ctx, result)
            undone.add(ctx.forward_key)

    if is_sound:
        assert world.prove(saga).outcomes.keys() == {"completed", "compensated", "cancelled"}
    else:
        message = world.failure(saga)
        assert scenario_in(message) == "shop: late a"
        assert message.index("ended as cancelled") < message.index("with no result")


def test_an_undo_that_misses_the_late_effect_of_a_step_that_then_raises():
    world, saga, undone = World("a"), Saga("shop"), set()

    @saga.step(world.take, name="a").compensate
    def undo(ctx, result):
        if result or ctx.forward_key not in undone:
            world.give_back(ctx, result)
            undone.add(ctx.forward_key)

    assert faults_in(world.failure(saga)) == [
        "Step 'a' stalls and loses its claim, has its effect after the undo has ended, and then raises."
    ]


@pytest.mark.parametrize("has_undo", [True, False])
def test_the_loser_of_a_race_needs_an_undo(has_undo):
    world, saga, offer = World("a"), Saga("shop"), Saga("offer", input=int)
    take = offer.step(world.take, name="a")
    offer.step(lambda ctx: ctx.sleep("think", ctx.input), name="answer")
    saga.step(lambda ctx: ctx.first([ctx.spawn(f"offer {n}", offer, n) for n in (60, 600)]), name="race")

    if has_undo:
        take.compensate(world.give_back)
        assert world.prove(saga, scenarios=150).outcomes.keys() == {"completed", "compensated", "cancelled"}
    else:
        assert "fails with no fault injected" in world.failure(saga)


def test_a_pass_that_differs_from_the_record_fails_with_both_sides():
    world, saga, passes = World(""), Saga("shop"), []

    @saga.step
    def pay(ctx):
        passes.append(1)
        ctx.checkpoint("card" if len(passes) == 1 else "invoice", lambda: 1)

    message = world.failure(saga, check=None, reset=passes.clear)

    assert scenario_in(message) == "shop: dies pay"
    assert "Step 'pay' does not match what it has stored" in message
    assert "The record has the checkpoint 'card' next, but this pass has the checkpoint 'invoice'" in message


def test_faults_with_progress_between_them_do_not_use_up_the_attempts():
    def bill(ctx):
        for month in range(3):
            ctx.checkpoint(f"bill {month}", lambda: 1)
            ctx.sleep(f"month {month}", 30 * 86_400)

    saga = Saga("shop")
    saga.step(bill, retry=Retry(max_attempts=2))

    proof = World("").prove(saga, replay="shop: fails bill, fails bill#3, fails bill#5")

    assert proof.outcomes == {"completed": 1}


def test_a_run_that_a_fault_leaves_waiting_for_ever():
    world, saga = World(""), Saga("shop")
    saga.step(lambda ctx: ctx.facts.update("done", lambda _: True).version, name="a", on_failure="skip")
    saga.step(lambda ctx: ctx.wait_for_fact("done").value, name="b")

    message = world.failure(saga)

    assert "The run never ends: it waits for a new version of fact 'done'." in message
    assert scenario_in(message) == "shop: keeps-failing a"


def test_an_undo_that_asks_for_a_person_is_for_check_to_judge():
    world, saga = World("a"), Saga("shop")

    class Unsendable(Permanent):
        pass

    @saga.step(world.take, name="a").compensate
    def undo(ctx, result):
        raise Unsendable("it has been read")

    proof = world.prove(saga, check=lambda status: None)

    assert proof.outcomes.keys() == {"completed", "escalated"}
    assert "The run is escalated, and check raises" in world.failure(saga)
