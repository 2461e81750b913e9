import pytest

from orchestrator import InvalidInput, LimitExceeded


def line(marker):
    return [(claim.agent, claim.sequence) for claim in marker.claims]


def test_claims_stand_in_line_and_leave_the_fact_alone(make_app):
    app, other = make_app(), make_app()
    app.facts.put("job", "open", expected_version=0)
    for agent in ("zoe", "ana", "zoe", "ben"):
        assert app.markers.claim("job", agent).winner == "zoe"

    assert line(other.markers.get("job")) == [("zoe", 1), ("ana", 2), ("ben", 4)]
    assert (other.markers.release("job", "zoe").winner, app.markers.release("job", "zoe").winner) == (
        "ana",
        "ana",
    )
    assert (app.facts.get("job").version, app.markers.get("other").winner) == (1, None)


def test_a_claim_expires_unless_it_is_renewed_and_a_reader_records_that(app, clock):
    for agent, ttl in (("ana", 10), ("ben", 15), ("cy", 60)):
        app.markers.claim("job", agent, ttl=ttl)
    clock.tick(9)
    app.markers.claim("job", "ana", ttl=10)
    clock.tick(9)
    assert line(app.markers.get("job")) == [("ana", 1), ("cy", 3)]
    assert [event.type for event in app.events()][-1] == "MarkerExpired"

    clock.tick(1)
    assert line(app.markers.claim("job", "ana")) == [("cy", 3), ("ana", 7)]


def test_lists_and_counts_are_of_the_claims_that_stand(app, clock):
    for key, ttl in (("a/1", 5), ("a/2", 50), ("a/3", 50), ("b/1", 50)):
        for agent in ("ana", "ben"):
            app.markers.claim(key, agent, ttl=ttl)
    clock.tick(5)

    assert (app.markers.count("a/"), app.markers.count()) == (2, 3)
    assert [(each.key, each.winner) for each in app.markers.list("a/", after="a/2")] == [("a/3", "ana")]


def test_a_bad_claim_is_refused(app, monkeypatch):
    monkeypatch.setattr("orchestrator.coordination.markers.rules.MAX_PARTIES", 1)
    app.markers.claim("job", "ana")
    with pytest.raises(LimitExceeded, match="'job' has 1 claims"):
        app.markers.claim("job", "ben")
    with pytest.raises(InvalidInput, match="ttl"):
        app.markers.claim("job", "ana", ttl=0)

    assert len(app.events()) == 1
