"""One line, the right exit code, and nothing written."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.helpers import Result, write

ORDER = '{"item": "pen", "count": 1}'


@pytest.fixture
def shop(shop):
    return write(shop, Path(shop).read_text().replace('print("importing")', ""))


def files():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["run", "shop.py", "shop", "--input", '{"item": "pen", "count": "x"}'], "field 'count'"),
        (["run", "shop.py", "shop", "--input", "{item}"], "not valid JSON at line 1, column 2"),
        (["run", "shop.py", "shop", "--input", "[" * 100_000], "100 levels"),
        (["run", "shop.py", "shop", "--input", "@absent.json"], "absent.json cannot be read"),
        (
            ["run", "shop.py", "shop", "--each", "rows.csv"],
            "rows.csv row 2 (line 3) does not fit its type: field 'count'",
        ),
        (["run", "shop.py", "shop", "--each", "rows.csv", "--input", "1"], "not both"),
        (["start", "shop.py", "shop", "--each", "rows.csv", "--id", "{item}"], "both have the id 'pen'"),
        (["start", "shop.py", "shop", "--input", ORDER, "--id", "x" * 513], "the limit is 512"),
        (["start", "shop.py", "shp"], "Did you mean 'shop'"),
        (["start", "absent.py", "shop"], "no Python file at absent.py"),
        (["start", "absent", "shop"], "No module named 'absent'"),
        (["start", "shop:shp", "shop"], "no attribute 'shp'"),
        (["worker", "shop.py", "--lease", "soon"], "--lease 'soon' is not a duration"),
        (["worker", "shop.py", "--processes", "0"], "--processes must be"),
        (["worker", "shop.py", "--concurrency", "many"], "--concurrency"),
        (["migrate", "--db", "mysql://me:secret@localhost/db"], "not 'mysql'"),
        (["frobnicate"], "No such command"),
        *(
            ([*command, "--db", "typo.db"], "no database at")
            for command in (["status"], ["events"], ["cancel", "x"])
        ),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else value[0],
)
def test_bad_usage_or_input(cli, shop, arguments, phrase):
    write("rows.csv", "item,count\npen,1\npen,many")
    before = files()
    result = cli(*arguments)

    result.refused(2, phrase)
    assert "secret" not in result.err
    assert files() == before


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("shop.step(lambda ctx: 1, name='x', after=['x'])", "cycle: 'x' -> 'x'"),
        ("shop.step(lambda ctx: 1, name='x', after=['chrge'])", "Did you mean 'charge'"),
        ("shop.step(lambda ctx: 1, name='charge')", "two steps named 'charge'"),
        ("1 / 0", "broken.py, line 2"),
        ("def", "SyntaxError"),
    ],
)
def test_a_broken_app(cli, shop, source, phrase):
    write("broken.py", f"from shop import shop\n{source}")

    cli("worker", "broken.py", "--processes", 2).refused(2, phrase)
    assert not Path("orchestrator.db").exists()


def test_an_unknown_run_and_an_ambiguous_time(cli, app):
    app.enqueue("task", id="one")

    cli("status", "two").refused(2, "no run with the id 'two'")
    cli("replay", "one", "--at", "2026-03-01T09:00").refused(2, "no time zone")


def test_the_limit_on_a_value_can_be_set(cli, shop, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_MAX_VALUE_BYTES", "10")

    cli("start", shop, "shop", "--input", ORDER).refused(2, "24 bytes as JSON; the limit is 10")


@pytest.mark.parametrize("command", [["status"], ["migrate"], ["run", "shop.py", "shop", "--input", ORDER]])
def test_a_file_that_is_not_ours_is_left_alone(cli, shop, command):
    write("notes.db", "Dear diary, " * 100)
    cli("migrate", "--db", "newer.db")
    with closing(sqlite3.connect("newer.db")) as database, database:
        database.execute("UPDATE orchestrator_alembic_version SET version_num = '9999'")
    before = files()

    cli(*command, "--db", "notes.db").refused(4, "notes.db is not a SQLite database")
    cli(*command, "--db", "newer.db").refused(4, "newer release", "Upgrade")
    assert files() == before


def test_reading_adds_nothing_to_another_programs_database(cli):
    with closing(sqlite3.connect("theirs.db")) as database:
        database.execute("CREATE TABLE theirs (a)")
    before = files()

    cli("runs", "--db", "theirs.db").refused(2, "no orchestrator tables")
    assert files() == before


def can_mount():
    command = ["unshare", "-rm", "mount", "-t", "tmpfs", "none", "/tmp"]
    return shutil.which("unshare") and subprocess.run(command, capture_output=True).returncode == 0


@pytest.mark.skipif(not can_mount(), reason="needs Linux user namespaces, to mount a small disk")
@pytest.mark.parametrize(
    ("spoil", "phrase"),
    [
        ("head -c 2000000 /dev/zero > disk/filler 2> /dev/null", "full"),
        ("mount -o remount,ro disk", "read-only"),
    ],
)
@pytest.mark.parametrize("existing", [True, False])
def test_a_full_or_read_only_disk(shop, spoil, phrase, existing):
    Path("disk").mkdir()
    ours = f'"{sys.executable}" -m orchestrator'
    script = f"""
        mount -t tmpfs -o size=1m none disk || exit 99
        {f"{ours} migrate --db disk/x.db > /dev/null" if existing else ""}
        {spoil}
        {ours} run shop.py shop --input '{ORDER}' --db disk/x.db
        code=$?
        cp disk/x.db copy.db 2> /dev/null
        exit $code
    """
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script], capture_output=True, text=True)

    Result(done.returncode, done.stdout, done.stderr).refused(4, "x.db", phrase)
    if existing:
        with closing(sqlite3.connect("copy.db")) as database:
            assert database.execute("SELECT count(*) FROM orchestrator_events").fetchall() == [(0,)]
    else:
        assert not Path("copy.db").exists() or Path("copy.db").stat().st_size == 0
