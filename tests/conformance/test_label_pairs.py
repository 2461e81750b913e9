"""The pairs of labels hold for runs that format 1 stored, before the migration or after it."""

import json

import pytest
from alembic.script import ScriptDirectory
from sqlalchemy import make_url, text
from sqlalchemy.orm import Session

from orchestrator import Orchestrator
from orchestrator.store import label_pair_index
from tests.helpers import one_step
from tests.servers.base import free_port
from tests.servers.postgres import PASSWORD

LABELS = [dict.fromkeys("aBcdéfghi"[:count], "x" * 400 * (count % 2)) for count in (0, 1, 2, 3, 8, 9)]


@pytest.fixture(autouse=True)
def _replayed_migration():
    """These tests need the real one."""


@pytest.fixture(autouse=True)
def _format_1(url, sql, monkeypatch):
    revisions = ScriptDirectory.iterate_revisions
    with monkeypatch.context() as patch:
        patch.setattr(ScriptDirectory, "iterate_revisions", lambda own, *_: revisions(own, "0001", None))
        with Orchestrator(url) as old:
            old.breakers()
    sql("UPDATE orchestrator_alembic_version SET version_num = '0001'")


def store_as_format_1(sql, origin, labels):
    run = {"origin": origin, "stream": f"run:{origin}"}
    sql(
        "INSERT INTO orchestrator_runs (origin, stream, saga, plan, status, outcome, created_us, compacted, "
        "labels, input) VALUES (:origin, :stream, 'shop', '', 'running', '', 0, false, :labels, '')",
        labels=json.dumps(labels),
        **run,
    )
    for key, value in labels.items():
        sql(
            "INSERT INTO orchestrator_labels VALUES (:key, :value, :origin, :stream)",
            key=key,
            value=value,
            **run,
        )
    return {(*pair, *run.values()) for pair in label_pair_index.pairs("shop", labels)}


def test_the_migration_and_the_trigger_write_what_a_replay_gives(make_app, sql):
    before = [store_as_format_1(sql, origin, labels) for origin, labels in enumerate(LABELS, 1)]
    make_app().events()
    after = [store_as_format_1(sql, origin, labels) for origin, labels in enumerate(LABELS, 101)]

    assert list(map(len, before)) == [0, 1, 3, 6, 36, 1]
    assert set(sql("SELECT * FROM orchestrator_label_pairs")) == set().union(*before, *after)


@pytest.mark.parametrize("backend", ["postgres"])
def test_a_role_keeps_its_use_of_labels_through_the_migration(make_app, sql, url):
    role, address = f"worker_{free_port()}", make_url(url)
    where = f"SCHEMA {address.query['schema']} TO {role}"
    sql(
        f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'; GRANT USAGE ON {where}; "
        f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN {where}; "
        f"GRANT USAGE ON ALL SEQUENCES IN {where}"
    )
    make_app().events()

    with Orchestrator(address.set(username=role).render_as_string(hide_password=False)) as app:
        run = app.start(one_step(lambda ctx: 1), labels=LABELS[2])
        assert [each.id for each in app.runs(labels=LABELS[2])] == [run.id]


@pytest.mark.parametrize("backend", ["postgres"])
def test_the_trigger_leaves_a_callers_search_path_as_it_was(app, engine):
    app.events()
    with Session(engine) as session:
        session.execute(text("SET LOCAL search_path = public"))
        run = app.start(one_step(lambda ctx: 1), labels=LABELS[2], session=session)
        assert session.scalar(text("SHOW search_path")) == "public"
        session.commit()

    assert [each.id for each in app.runs(labels=LABELS[2])] == [run.id]
