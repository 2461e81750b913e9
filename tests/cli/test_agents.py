"""Output streams, questions and budgets on the command line."""

import json
import os
import select
import shlex
import signal
import subprocess
import sys

import pytest

from orchestrator.app.stream_updates import StreamUpdate
from orchestrator.cli.questions import _parse_answer
from orchestrator.cli.streams import _TextPrinter
from tests.helpers import PATIENCE_S, declined, drained, saga_of, write
from tests.http.servers import Client, served
from tests.http.test_streams import END, FAIL, applied, speaking, spoken

SOURCE = """
    from pydantic import BaseModel, field_validator
    from orchestrator import workflow

    class Refund(BaseModel):
        cents: int

        @field_validator("cents")
        @classmethod
        def is_round(cls, cents):
            assert cents % 100 == 0, "whole dollars only"
            return cents

    @workflow
    def refund(ctx):
        ctx.spend("tokens", 1200)
        ctx.spend("usd", 0.1)
        ctx.ask("Refund\\x1b[2J it?", subject={"note": "x" * 200 + "the end"})
        answer = ctx.ask("How much?", type=Refund, approvers=["ana"])
        return [answer.value.cents, answer.by, answer.reason]
"""


@pytest.fixture
def desk(app, url, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_DB", url)
    return write("desk.py", SOURCE)


def follower(spawn, *flags, **options):
    return spawn("-m", "orchestrator", "stream", "r", *flags, stderr=subprocess.PIPE, **options)


def test_a_pipe_gets_only_the_text_that_stands_and_json_gets_each_update(desk, app, spawn):
    with speaking(app) as say:
        plain, lines = (
            follower(spawn, *each, stdout=subprocess.PIPE, text=True) for each in ([], ["--json"])
        )
        assert "when the run ends" in plain.stderr.readline()
        updates = []
        for order in ("Yes", FAIL):
            say(order)
            updates.append(json.loads(lines.stdout.readline()))
        say("No,\x1b]0;title\x07\tsorry\r\n", "really", {"a": "\x9b"}, END)
        assert plain.communicate(timeout=PATIENCE_S) == (
            'No,\\x1b]0;title\\x07\tsorry\nreally\n{"a": "\\x9b"}\n',
            "",
        )
    assert [(each["retracted"], each["chunks"]) for each in updates] == [(0, ["Yes"]), (1, [])]
    updates += map(json.loads, lines.stdout)
    assert applied(updates) == [each.value for each in app.get("r").stream()]
    assert (plain.returncode, lines.wait(PATIENCE_S), updates[-1]["ended"]) == (0, 0, True)


@pytest.mark.skipif(sys.platform == "win32", reason="It needs a pseudo-terminal.")
def test_a_terminal_gets_text_as_it_comes_with_each_retraction_marked(desk, app, spawn, cli):
    screen, terminal = os.openpty()
    shown = bytearray()

    def until(text):
        while text.encode() not in shown:
            assert select.select([screen], [], [], PATIENCE_S)[0], shown
            shown.extend(os.read(screen, 4096))

    with speaking(app) as say:
        process = follower(spawn, stdout=terminal, env=os.environ | {"TERM": "dumb"})
        os.close(terminal)
        for order, text in (("Yes\x1b[2J", "Yes"), (FAIL, "retracted"), ("No", "No")):
            say(order)
            until(text)
        process.send_signal(signal.SIGINT)
        cursor = process.communicate(timeout=PATIENCE_S)[1].decode().split()[-1].rstrip(".")
        say(FAIL, "Never", END)
        app.get("r").wait(PATIENCE_S)
    os.close(screen)

    assert shown.decode().splitlines() == [
        "Yes\\x1b[2J",
        '[retracted the last 1 chunk: "Yes\\u001b[2J"]',
        "No",
    ]
    assert process.returncode == 130
    assert cli("stream", "r", "--after", cursor).out.endswith("Never\n")


def test_after_a_retraction_the_line_that_it_broke_off_is_printed_again(capsys):
    printer = _TextPrinter(is_live=True)
    for retracted, chunks in ((0, ["Hello.\nYour", " refund is", " on"]), (1, [" denied"])):
        printer.add(StreamUpdate(retracted, chunks, "", ended=False))

    marker = '[retracted the last 1 chunk: " on"]'
    assert capsys.readouterr().out == f"Hello.\nYour refund is on\n{marker}\nYour refund is denied"


def test_a_resumed_reader_is_told_of_a_retraction(desk, app, cli):
    with speaking(app) as say:
        say("Yes")
        next(app.get("r").stream(timeout=PATIENCE_S))
        first = cli("stream", "r", "--timeout", "0")
        say(FAIL, "No", END)
        app.get("r").wait(PATIENCE_S)
    assert (first.code, first.out, "has not ended within 0" in first.err) == (1, "Yes\n", True)
    resumed = cli("stream", "r", "--after", first.err.split()[-1].rstrip("."))
    assert resumed.out == "[retracted the last 1 chunk]\nNo\n"


def test_stream_says_what_is_wrong(desk, app, cli):
    spoken(app, "a")
    drained(app, saga_of(lambda ctx: ctx.stream().write("kept"), declined), id="failed")

    failed = cli("stream", "failed")
    assert (failed.code, failed.out, "is compensated (declined" in failed.err) == (1, "kept\n", True)
    assert "nothing in the stream 'outptu'" in cli("stream", "r", "outptu").err
    cli("stream", "nobody").refused(2, "nobody")
    cli("stream", "r", "--after", "7").refused(2, "cursor")
    cli("stream-link", "nobody").refused(2, "nobody")
    cli("stream-link", "r", "--expires", "2d").refused(2, "86,400")
    cli("stream-link", "r", "--server", "example.com").refused(2, "https://")


def test_a_printed_link_reads_the_stream(desk, app, cli):
    spoken(app, "a", name="notes")
    with served(app) as http, Client(http.root, None) as browser:
        assert browser.read(cli("stream-link", "r", "notes", "--server", f"{http.root}/").out.strip())[
            "chunks"
        ] == ["a"]
        assert browser.read(http.root + cli("stream-link", "r", "--json").json()["path"])["chunks"] == []


def test_run_stops_at_a_question_and_its_advice_works(desk, app, cli):
    again = "run", desk, "refund", "--id", "my run", "--budget", "tokens=2000"
    ran = cli(*again)
    [first] = app.questions()
    assert (ran.code, "\x1b" in ran.out, "the end" in ran.out) == (1, False, True)
    assert "for an answer to: Refund\\x1b[2J it?" in ran.out and "--id 'my run'" in ran.out
    assert "1 open question" in cli("status").out and cli("status", "--json").json()["questions"] == 1
    assert "Refund\\x1b[2J it?" in cli("questions").out
    [advice] = (line for line in ran.out.splitlines() if line.startswith("orchestrator answer"))
    assert cli(*shlex.split(advice.replace("yes|no", "Yes"))[1:]).code == 0
    cli("answer", first.id, "no").refused(3, "already been answered")

    assert "JSON --by NAME" in cli(*again).out
    [second] = cli("questions", "my run", "--approver", "ana", "--json").json()
    assert cli("questions", "--approver", "bo").out == "No open questions.\n"
    for code, arguments, phrase in [
        (3, ['{"cents": 100}', "--by", "bo"], "Its approvers are 'ana'"),
        (2, ["-5", "--by", "ana"], "-5 is not of type 'object'"),
        (2, ['{"cents": 100', "--by", "ana"], "VALUE"),
        (2, ['{"cents": 150}', "--by", "ana", "--app", desk], "whole dollars only"),
        (2, ["--yes"], "No such option"),
    ]:
        cli("answer", second["id"], *arguments).refused(code, phrase)
    cli("answer", "my run", "yes").refused(2, "is a run", second["id"])
    cli("questions", "nobody@q4").refused(2, "no question or run")
    file = write("answer.json", '{"cents": 500}')
    assert cli("answer", second["id"], f"@{file}", "--by", "ana", "--reason", "half").code == 0

    assert '{"cents": 500} by ana' in cli("questions", second["id"]).out
    last = cli(*again).out.splitlines()[-1]
    assert last.endswith('(result [500, "ana", "half"]), and has spent tokens 1,200 of 2,000, usd 0.1')


@pytest.mark.parametrize(
    ("schema", "typed", "meant"),
    [
        ({"type": "boolean"}, ["No", "y", "True", "maybe"], [False, True, True, "maybe"]),
        (
            {"type": "string"},
            ["no", "42", "[draft] ok", '"@ana"', '"a" or b'],
            ["no", "42", "[draft] ok", "@ana", '"a" or b'],
        ),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, ["7", "null"], ["7", None]),
        ({"type": ["integer", "array"]}, ["-7", "[1]"], [-7, [1]]),
    ],
)
def test_an_answer_is_read_by_the_questions_type(schema, typed, meant):
    assert [_parse_answer(each, schema, 1_000) for each in typed] == meant


def test_a_budget_is_given_to_each_run_and_shown_with_what_was_spent(desk, app, cli):
    rows = write("rows.jsonl", "null\nnull\n")
    started = cli(
        "start", desk, "refund", "--each", rows, "--budget", "tokens=5", "--budget", "usd=0.5", "--json"
    )
    assert [each["budget"] for each in started.json()] == [{"tokens": 5, "usd": 0.5}] * 2
    ran = cli("run", desk, "refund", "--id", "r", "--budget", "tokens=1000")

    assert (ran.code, "BudgetExceeded" in ran.out) == (1, True)
    assert all("tokens 1,200 of 1,000" in cli(*each).out for each in (["status", "r"], ["runs"]))
    for budget, phrase in (
        ("1000", "NAME=VALUE"),
        ("tokens=1,000", "must be a number"),
        ("tokens=-1", "from 0"),
    ):
        cli("start", desk, "refund", "--budget", budget).refused(2, phrase)
