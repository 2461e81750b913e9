"""What the command says when a person has probably meant something else."""

import pytest

from tests.helpers import write


@pytest.fixture(autouse=True)
def _app():
    write(
        "app.py",
        """
        from orchestrator import Saga

        release = Saga("release", input=str)

        @release.step(queue="models")
        def draft(ctx): ...

        @release.step
        def approve(ctx):
            ctx.wait_for("approval", name="first answer")

        @release.step(after=draft)
        def count(ctx):
            ctx.decision("ballot")
        """,
    )


def test_bare_text_is_told_how_to_be_json(cli):
    cli("start", "app.py", "release", "--input", "the spring one").refused(2, """'"like this"'""", "@FILE")


def test_a_wait_is_named_by_what_would_end_it(cli):
    lines = cli("run", "app.py", "release", "--input", '"spring"').out.splitlines()

    assert "   waiting  approve  for signal approval" in lines
    assert "   waiting  count  for decision ballot" in lines


def test_a_mistyped_queue_is_refused_and_an_idle_one_is_not(cli):
    cli("run", "app.py", "release", "--input", '"spring"')

    for command in ("pause", "resume"):
        cli(command, "modles").refused(2, "no queue named 'modles'", "Did you mean 'models'?")
    assert cli("pause", "models").err == ""


def test_a_signal_that_nearly_has_the_awaited_name_is_kept_with_a_note(cli):
    cli("run", "app.py", "release", "--input", '"spring"', "--id", "a")

    mistyped = cli("signal", "a", "aproval")

    assert (mistyped.code, "Did you mean 'approval'?" in mistyped.err) == (0, True)
    assert cli("signal", "a", "for later").err == cli("signal", "a", "approval").err == ""
