"""Files are closed to other users, and those beside a SQLite file follow it."""

import os
import stat
import subprocess
import tempfile
from pathlib import Path

import pytest

from orchestrator import Orchestrator
from tests.helpers import one_step

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Windows has no modes.")

LARGE = one_step(lambda ctx: ctx.run_id * 300_000)


@pytest.fixture(autouse=True, params=[0o000, 0o077])
def _umask(request):
    before = os.umask(request.param)
    yield
    os.umask(before)


def use(app, run_id="a"):
    app.run(LARGE, id=run_id)
    app.compact(older_than=0)


def modes(pattern):
    """Of the files, and of the folders."""
    paths = [each for top in Path().glob(pattern) for each in (top, *top.rglob("*"))]
    return tuple(
        {stat.S_IMODE(each.stat().st_mode) for each in paths if each.is_dir() == is_dir}
        for is_dir in (False, True)
    )


def test_all_that_is_created_is_for_its_owner_alone():
    with Orchestrator("shop.db", sagas=[LARGE]) as app:
        use(app)
        app.export("all.jsonl.gz")
        with Orchestrator("copy.db", archive="deep/archive") as copy:
            copy.import_("all.jsonl.gz")

        assert {each.name for each in Path().glob("shop*")} == {
            f"shop.db{suffix}" for suffix in ("", "-wal", "-shm", "-archive", "-artifacts")
        }
        assert modes("*") == ({0o600}, {0o700})


@pytest.mark.parametrize(("file", "folder"), [(0o660, 0o770), (0o640, 0o750)])
def test_side_files_follow_the_databases_mode_both_ways(file, folder):
    with Orchestrator("shop.db", sagas=[LARGE]) as first, Orchestrator("shop.db", sagas=[LARGE]) as second:
        use(first)
        Path("shop.db").chmod(file)
        use(second, "b")
        assert modes("shop*") == ({file}, {folder})

        Path("shop.db").chmod(0o600)
        second.close()
        second.runs()
        assert modes("shop*") == ({0o600}, {0o700})


def test_a_closed_folder_is_not_opened_to_everybody():
    with Orchestrator("shop.db", sagas=[LARGE]) as app:
        use(app)
        app.close()
        Path("shop.db").chmod(0o644)
        app.runs()

    assert modes("shop.db-a*") == ({0o640}, {0o750})


def test_no_link_beside_the_database_is_followed():
    Path("private").touch(0o600)
    with Orchestrator("shop.db", sagas=[LARGE]) as app:
        use(app)
    Path("shop.db-archive/link").symlink_to(Path("private").absolute())
    Path("shop.db").chmod(0o660)

    with Orchestrator("shop.db") as app:
        app.runs()

    assert modes("shop.db-artifacts") == ({0o660}, {0o770})
    assert modes("private")[0] == {0o600}


@pytest.mark.parametrize(("before", "after"), [(0o644, 0o600), (0o640, 0o640), (0o600, 0o600)])
def test_an_export_that_is_replaced_keeps_only_rights_that_its_group_was_given(app, before, after):
    app.run(one_step(lambda ctx: 1))
    app.export("all.jsonl")
    Path("all.jsonl").chmod(before)

    app.export("all.jsonl")

    assert modes("all.jsonl")[0] == {after}


@pytest.mark.parametrize("backend", ["postgres"])
@pytest.mark.parametrize(("given", "file", "folder"), [(0o755, 0o600, 0o700), (0o2770, 0o660, 0o2770)])
def test_on_a_server_files_are_shared_as_their_folder_is(make_app, given, file, folder):
    Path("files").mkdir()
    Path("files").chmod(given)

    use(make_app(LARGE, archive="files", artifacts="files"))

    assert modes("files/*") == ({file}, {folder})


def test_scaffolded_sources_are_ordinary_files(cli):
    assert cli("init", "shop", umask=0o022).code == 0
    assert modes("shop") == ({0o644}, {0o755})


MEMBER = """
import os, sys
from orchestrator import Orchestrator
from tests.security.test_permissions import LARGE
from tests.security.test_permissions import use

# Python's own files may be closed to these users, so all is imported first.
with Orchestrator(":memory:", sagas=[LARGE]) as warm:
    use(warm), warm.verify(), warm.get("a").events(), warm.get("a").result()
user = int(sys.argv[1])
os.setgroups([5000]), os.setgid(user), os.setuid(user)
with Orchestrator("shop.db", sagas=[LARGE]) as app:
    use(app, sys.argv[1][-1])
    print(len(app.runs()), app.verify().ok, flush=True)
    sys.stdin.read()
"""


@pytest.mark.skipif(os.name == "posix" and os.geteuid() != 0, reason="Only root can act as other users.")
def test_a_group_shares_a_database_that_was_given_to_it(spawn):
    with tempfile.TemporaryDirectory() as folder:
        (database := Path(folder, "shop.db")).touch()
        for path, mode in ((folder, 0o770), (database, 0o660)):
            os.chown(path, 5001, 5000)
            Path(path).chmod(mode)

        # The first keeps the database open, so the second must use its WAL.
        for count, user in enumerate((5001, 5002), 1):
            member = spawn("-c", MEMBER, user, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            assert member.stdout.readline() == b"%d True\n" % count
