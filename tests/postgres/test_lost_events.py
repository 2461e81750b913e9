"""Behind a connection pooler, a failover can lose a process's last commit and leave its connection open."""

from tests.helpers import saga_of, types


def test_a_command_that_is_sent_again_is_not_answered_from_the_lost_commit(app, sql):
    saga = saga_of(lambda ctx: 1)
    for _ in range(15):
        run = app.start(saga)
    run.signal("paid", id="once")
    sql("ALTER TABLE orchestrator_events DISABLE TRIGGER USER")
    sql("DELETE FROM orchestrator_events WHERE type = 'SignalReceived'")

    run.signal("paid", id="once")

    assert types(run).count("SignalReceived") == 1 and app.verify().faults == []
