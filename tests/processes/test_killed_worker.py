"""A worker is killed in the middle of long-lived work, and another carries it on."""

from pathlib import Path

import pytest

from tests.helpers import PATIENCE_S, write

AGENTS = """
    import os, signal
    from orchestrator import Orchestrator, Retry, Saga

    def ask(prompt):
        with open("calls", "a") as calls:
            print(prompt, file=calls)
        return prompt.upper()

    part, goal = Saga("part"), Saga("goal")
    part.step(lambda ctx: ctx.input, name="work")

    @goal.step(retry=Retry(initial_delay=0))
    def manage(ctx):
        handles = []
        for turn in range(4):
            if (ctx.attempt, turn) == (1, 2):
                os.kill(os.getpid(), signal.SIGKILL)
            answer = ctx.checkpoint(f"turn {turn}", lambda: ask(f"part {turn}"))
            handles.append(ctx.spawn(f"part {turn}", part, answer))
        return ctx.gather(handles)

    app = Orchestrator(sagas=[part, goal])
    app.start(goal, id="goal")
    app.work(until_idle=True, lease=0.5)
"""


@pytest.mark.parametrize("backend", ["sqlite", "postgres"])
def test_a_killed_manager_repeats_no_model_call_and_spawns_no_child_twice(app, spawn):
    script = write("agents.py", AGENTS)

    assert [spawn(script).wait(PATIENCE_S) for _ in range(2)] == [-9, 0]

    assert app.get("goal").result(0) == [f"PART {turn}" for turn in range(4)]
    assert Path("calls").read_text().splitlines() == [f"part {turn}" for turn in range(4)]
    assert len(app.runs(parent="goal")) == 4
