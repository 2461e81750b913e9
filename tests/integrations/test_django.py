"""The project of docs/recipes/django.md, in processes of its own."""

import re
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from sqlalchemy import make_url

from orchestrator import Orchestrator
from tests.helpers import PATIENCE_S, ROOT, write

MODELS = """
    from django.db import models

    class Order(models.Model):
        state = models.TextField(default="new")
"""
PRELUDE = """
from shop.worker import app
import pytest
from asgiref.sync import sync_to_async
from django.conf import settings
from django.db import connection, connections, transaction
from orchestrator import *
from orders.models import Order
from orders.sagas import fulfil
with connection.schema_editor() as editor:
    editor.create_model(Order)
"""


@pytest.fixture(params=["sqlite", "postgres"])
def project(request):
    """Gives the database's URL."""
    url = str(Path("db.sqlite3").absolute())
    database = {"ENGINE": "django.db.backends.sqlite3", "NAME": url}
    database["OPTIONS"] = {"transaction_mode": "IMMEDIATE", "timeout": PATIENCE_S}
    if request.param == "postgres":
        parts = make_url(url := request.getfixturevalue("empty"))
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": parts.database, "USER": parts.username}
        database |= {"PASSWORD": parts.password, "HOST": parts.host, "PORT": parts.port}
        database["OPTIONS"] = {"application_name": "django"}
    page = (ROOT / "docs/recipes/django.md").read_text("utf-8")
    for name, source in re.findall(r"^```py\n# (\S+)\n(.*?)^```", page, re.S | re.M):
        Path(name).parent.mkdir(exist_ok=True)
        write(name, source)
    settings = {"DATABASES": {"default": database | {"CONN_MAX_AGE": None}}, "ORCHESTRATOR_DB": url}
    write("shop/settings.py", f"INSTALLED_APPS = ['orders']\nglobals().update({settings!r})")
    write("orders/models.py", MODELS)
    return url


def python(source):
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr


def in_project(source):
    python(PRELUDE + dedent(source))


def test_a_view_starts_a_run_that_the_worker_command_finishes(project, cli):
    in_project("from orders.views import place; assert b'order-1' in place(None).content")
    assert cli("worker", "shop.worker", "--until-idle", cwd=".").code == 0

    with Orchestrator(project) as app:
        assert app.get("order-1").result(0) == "Your order is shipped."


def test_a_run_shares_the_fate_of_its_block_and_wakes_workers_only_on_commit(project):
    in_project("""
        woken = []
        app._runtime.wake_workers = woken.append
        with transaction.atomic():
            app.start(fulfil, Order.objects.create().id, id="undone", session=connection)
            transaction.set_rollback(True)
        with transaction.atomic():
            with pytest.raises(ZeroDivisionError), transaction.atomic():
                app.start(fulfil, 0, id="nested", session=connection)
                1 / 0
            run = app.start(fulfil, Order.objects.create().id, id="kept", session=connections["default"])
            with pytest.raises(Conflict):
                app.start(fulfil, 99, id="kept", session=connection)
            assert Order.objects.count() == 1 and woken == []
        assert len(woken) == 1 and [run.id for run in app.runs()] == ["kept"]
        with pytest.raises(InvalidInput, match="transaction.atomic"):
            app.start(fulfil, 1, session=connection)
    """)


@pytest.mark.parametrize("project", ["postgres"], indirect=True)
def test_no_attempt_meets_a_connection_that_the_server_has_dropped(project):
    in_project("""
        def drop():
            with connection.cursor() as cursor:
                cursor.execute(
                    "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity WHERE pid <> "
                    "pg_backend_pid() AND application_name = 'django' AND datname = current_database()"
                )

        async def count(ctx):
            return await Order.objects.acount()

        def decline(ctx):
            raise Permanent("declined")

        undone, once, saga = [], Retry(max_attempts=1), Saga("saga")
        first = saga.step(lambda ctx: Order.objects.count(), name="sync", retry=once)
        first.compensate(lambda ctx, result: undone.append(Order.objects.count()), retry=once)
        saga.step(count, retry=once)
        saga.step(lambda ctx: sync_to_async(Order.objects.count)(), name="awaitable", retry=once)
        saga.step(decline)
        app = Orchestrator(settings.ORCHESTRATOR_DB, sagas=[saga])
        with app.worker(concurrency=1):
            for _ in range(3):
                status = app.start(saga).wait(60)
                assert (status.status, status.error.message) == ("compensated", "declined"), status
                drop()
        assert undone == [0] * 3
    """)


def test_a_steps_connection_is_closed_once_it_is_too_old(project):
    in_project("""
        connections.settings["default"]["CONN_MAX_AGE"] = 0
        used, saga = [], Saga("saga")

        def use(ctx):
            used.append(connections["default"])
            return Order.objects.count()

        saga.step(use)
        saga.step(sync_to_async(use), name="in_thread")
        assert app.run(saga).result() == 0
        assert [each.connection for each in used] == [None, None]
    """)


@pytest.mark.parametrize("imported", ["", "import django.db"])
def test_a_program_without_a_django_project_is_left_alone(imported):
    source = f"""
        import sys
        {imported}
        from orchestrator import Orchestrator, Saga
        saga = Saga("saga")
        saga.step(lambda ctx: 1, name="one")
        assert Orchestrator("a.db").run(saga).result() == 1
        assert ("django" in sys.modules) == {bool(imported)}
    """
    python(dedent(source))
