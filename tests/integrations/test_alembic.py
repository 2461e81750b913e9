"""A user's Alembic history, with the stock `env.py`, beside our tables."""

import re
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from sqlalchemy import NullPool, create_engine, inspect, make_url

from orchestrator import Orchestrator
from tests.helpers import PATIENCE_S, saga_of, write

saga = saga_of(lambda ctx: 1)
MODELS = """
    from sqlalchemy import Column, Integer, MetaData, Table
    metadata = MetaData()
    for name in ("customer", "orchestrator_of_theirs"):
        Table(name, metadata, Column("id", Integer, primary_key=True))
"""
APP = """
    from orchestrator import Orchestrator, Saga
    saga = Saga("saga")
    saga.step(lambda ctx: 1, name="one")
    app = Orchestrator({url!r}, sagas=[saga])
    app.schedule("nightly", saga, cron="@daily")
"""


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return "sqlite:///shop.db" if request.param == "sqlite" else request.getfixturevalue("empty")


def alembic(*arguments, code=0):
    command = [sys.executable, "-m", "alembic", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE_S)
    assert done.returncode == code, done.stderr
    return done.stderr


def project(url, template="generic", imports="models"):
    assert entry_points(group="alembic.plugins"), "install the package again, for its entry points"
    if template == "async":
        driver = "sqlite+aiosqlite" if "sqlite" in url else "postgresql+asyncpg"
        url = make_url(url).set(drivername=driver).render_as_string(hide_password=False)
    write("models.py", MODELS)
    alembic("init", "-t", template, "theirs")
    edit("alembic.ini", "sqlalchemy.url = .*", f"sqlalchemy.url = {url}")
    edit("theirs/env.py", "target_metadata = None", f"import {imports}; target_metadata = models.metadata")


def edit(path, pattern, text):
    Path(path).write_text(re.sub(pattern, text, Path(path).read_text(), count=1))


def tables(url):
    return set(inspect(create_engine(url, poolclass=NullPool)).get_table_names())


@pytest.mark.parametrize("template", ["generic", "async"])
def test_autogenerate_sees_only_the_users_tables(url, template):
    project(url, template)
    with Orchestrator(url, sagas=[saga]) as app:
        run, ours = app.start(saga), tables(url)
        with create_engine(url, poolclass=NullPool).begin() as connection:
            connection.exec_driver_sql("CREATE TABLE obsolete (id integer)")
        said = alembic("revision", "--autogenerate")
        alembic("upgrade", "head")
        app.drain()

        assert re.findall("removed .*", said) == ["removed table 'obsolete'"]
        assert tables(url) == ours | {"alembic_version", "customer", "orchestrator_of_theirs"}
        assert (run.result(0), app.verify().ok) == (1, True)


@pytest.mark.parametrize("place", ["env.py", "revision"])
def test_our_tables_can_be_made_in_the_middle_of_a_users_run(url, place):
    write("shop.py", APP.format(url=url))
    project(url, imports="models, shop" if place == "env.py" else "models")
    upgrade = """
        import sqlalchemy as sa
        from alembic import context, op
        revision, down_revision = "first", None
        def upgrade():
            import shop
            op.create_table("customer", sa.Column("id", sa.Integer))
            assert not context.is_offline_mode()
    """
    write("theirs/versions/first.py", upgrade)
    alembic("upgrade", "head")

    assert tables(url) > {"customer", "orchestrator_events"}


def test_postgresql_refuses_a_revision_that_was_generated_without_the_plugin(empty):
    project(url := empty)
    plugins = ["alembic.autogenerate.*", "~alembic.autogenerate.saga_orchestrator"]
    edit("theirs/env.py", "connection=connection,", f"connection=connection, autogenerate_plugins={plugins},")
    with Orchestrator(url) as app:
        run, ours = app.run(saga), tables(url)
        alembic("revision", "--autogenerate")

        assert "orchestrator_log_must_not_be_dropped" in alembic("upgrade", "head", code=1)
        assert (tables(url) >= ours, run.replay().status) == (True, "completed")
