"""Each check can fail: it catches an engine that is broken on purpose."""

import pytest

from tests.simulator import campaign
from tests.simulator.__main__ import main
from tests.simulator.breaks import BREAKS
from tests.simulator.checker import CHECKS


def test_every_check_has_a_break():
    assert {each.check for each in BREAKS.values()} == CHECKS


@pytest.mark.parametrize("name", BREAKS)
def test_a_broken_engine_is_caught_by_its_rule_and_not_by_a_crash(name):
    seed = campaign.first_to_catch(name, [BREAKS[name].seed, *range(2_000)])

    assert seed is not None


def test_a_failing_seed_shows_its_rule_its_history_and_how_to_replay_it(capsys):
    assert main(["--break", "new-key-each-attempt"]) == 1
    shown = capsys.readouterr().out

    assert "rule 4 is broken: a task has one key, at run:" in shown
    assert "-> run:" in shown and "TaskClaimed" in shown
    assert main(shown.splitlines()[-1].removeprefix("Replay: python -m tests.simulator ").split()) == 1
    assert capsys.readouterr().out == shown


def test_a_sound_engine_passes_the_command(capsys):
    assert main(["--seeds", "3", "--first", "7", "--jobs", "1"]) == 0
    assert capsys.readouterr().out.startswith("3 seeds from 7 in ")
