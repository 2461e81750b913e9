import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_group

from orchestrator.cli.main import cli_for
from tests.helpers import write


def order(item="pen", count=1):
    return json.dumps({"item": item, "count": count})


def test_help_does_not_import_the_database_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", "--help"]
    done = subprocess.run(command, capture_output=True, encoding="utf-8", check=True)

    assert "replay" in done.stdout
    assert "typer" in done.stderr
    assert "sqlalchemy" not in done.stderr


def test_a_command_prepares_only_its_own_group_and_an_unknown_one_prepares_all():
    everything = set(get_group(cli_for("stats")).commands)

    for name in everything:
        assert {name} <= set(get_group(cli_for(name)).commands) < everything


def test_init_writes_a_saga_that_runs_and_a_test_that_passes(cli):
    assert cli("init", "new").code == 0
    assert cli("run", "new/checkout.py", "checkout", "--input", '{"item": "book", "cents": 1}').code == 0
    assert subprocess.run([sys.executable, "-m", "pytest", "-q", "new"], capture_output=True).returncode == 0

    write("new/checkout.py", "mine")
    cli("init", "new").refused(2, "exists already")
    assert Path("new/checkout.py").read_text() == "mine"


def test_run_shows_steps_going_forward_and_being_undone(cli, shop):
    result = cli("run", shop, "shop", "--input", order(count=9), "--id", "one")
    lines = [
        " ".join(line.split()) for line in result.out.splitlines() if line not in ("importing", "reserving")
    ]

    assert result.code == 1
    assert lines == [
        "running reserve",
        "done reserve",
        "running charge",
        "failed charge Permanent: too many of pen",
        "undoing reserve",
        "undone reserve",
        "Run one is compensated (charge: Permanent: too many of pen)",
    ]


def test_json_is_one_value_whatever_the_steps_print(cli, shop):
    result = cli("run", shop, "shop", "--input", f"@{write('order.json', order())}", "--json")

    assert (result.code, result.json()["status"], result.json()["steps"]["charge"]["result"]) == (
        0,
        "completed",
        1,
    )
    assert "reserving" in result.err


@pytest.mark.parametrize(("item", "code", "status"), [("pen", 0, "compensated"), ("stuck", 1, "escalated")])
def test_with_each_only_a_run_that_has_not_ended_fails_the_command(cli, shop, item, code, status):
    result = cli(
        "run",
        shop,
        "shop",
        "--each",
        write("rows.csv", f"item,count\npen,1\n{item},9"),
        "--id",
        "o",
        "--json",
    )

    assert result.code == code
    assert [(each["id"], each["status"]) for each in result.json()] == [("o-1", "completed"), ("o-2", status)]


def test_only_starting_and_working_need_the_code(cli, shop):
    db = "--db", "shop.db"
    assert cli("start", shop, "shop", "--input", order(), "--id", "a", "--label", "k=v", *db).out == "a\n"
    cli("start", shop, "shop", "--input", order(), "--id", "b", *db)
    [queue] = cli("queues", "--json", *db).json()
    assert {"name": "default", "ready": 2, "running": 0, "delayed": 0}.items() <= queue.items()
    cli("cancel", "b", "--expected-version", 1, *db).refused(3, "at version 2")
    assert (
        cli("cancel", "b", "--reason", "no", "--expected-version", 2, "--json", *db).json()["status"]
        == "cancelled"
    )
    assert cli("worker", shop, "--until-idle", "--name", "w", "--json", *db).json() == {
        "name": "w",
        "state": "stopped",
    }
    Path(shop).unlink()

    status = cli("status", "a", "--json", *db).json()
    assert (status["status"], status["labels"]) == ("completed", {"k": "v"})
    assert cli("replay", "a", "--at", status["ended_at"], "--json", *db).json() == status
    assert cli("replay", "a", "--at", 3, "--json", *db).json()["steps"]["reserve"]["owner"] == "w"
    assert cli("status", "--json", *db).json()["runs"] == {"completed": 1, "cancelled": 1}
    assert [each["id"] for each in cli("runs", "--label", "k=v", "--since", "1h", "--json", *db).json()] == [
        "a"
    ]
    events = [json.loads(line) for line in cli("events", "--after", 5, "--json", *db).out.splitlines()]
    assert [event["position"] for event in events] == list(range(6, 6 + len(events)))
    assert sum(event["stream"].startswith("run:") for event in events) == 9
    assert len(cli("events", "a", *db).out.splitlines()) == status["version"]
    cli("cancel", "a", *db).refused(3, "ended as completed")
    assert not Path("orchestrator.db").exists()


def test_events_can_be_followed(spawn, app):
    app.enqueue("first")
    follower = spawn("-m", "orchestrator", "events", "--follow", "--json", stdout=subprocess.PIPE)
    seen = [json.loads(follower.stdout.readline()) for _ in range(3)]
    app.enqueue("first")
    seen += [json.loads(follower.stdout.readline()) for _ in range(2)]

    assert [event["position"] for event in seen] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("target", ["main.py", "main", "main:app", "main.py:app"])
def test_an_app_is_a_file_a_module_or_an_attribute_and_db_wins(cli, shop, target):
    write("main.py", "from shop import *\napp = Orchestrator('sqlite:///own.db', sagas=[shop])")
    flags = ("--db", "sqlite:///given.db") if ":" in target else ()

    assert cli("start", target, "shop", "--input", order(), *flags).code == 0
    assert [path.name for path in Path().glob("*.db")] == ["given.db" if flags else "own.db"]


def test_migrate_creates_the_tables_and_can_be_repeated(cli):
    assert [cli("migrate", "--json").json()["schema"] for _ in range(2)] == ["0002"] * 2
    assert cli("runs", "--json").json() == []


def test_users_text_stays_text(cli, shop, monkeypatch):
    hostile = "[bold]:smile:[/nope]\x1b]0;title\x07\x9b2J\u202e\r"
    shown = "[bold]:smile:[/nope]\\x1b]0;title\\x07\\x9b2J\\u202e\\"
    results = [
        cli(
            "start",
            shop,
            "shop",
            "--input",
            order(hostile, 9),
            "--id",
            hostile,
            "--label",
            f"{hostile}={hostile}",
        ),
        cli("worker", shop, "--until-idle", "--name", hostile),
        cli("run", shop, "shop", "--input", order(hostile, 9)),
        cli("run", shop, "shop", "--each", write("rows.jsonl", order(hostile, 9))),
        *(cli(command) for command in ("runs", "events", "workers")),
        *(cli(command, hostile) for command in ("status", "replay", "cancel")),
        cli("runs", hostile),
    ]

    for result in results:
        output = (result.out + result.err).replace("importing\n", "").replace("reserving\n", "")
        assert shown in output
        assert not set(output) & set("\x1b\x07\x9b\u202e\r")
    assert cli("status", hostile, "--json").json()["id"] == hostile
