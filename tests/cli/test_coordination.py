import pytest

from orchestrator import Trigger, View
from tests.conformance.test_withdrawn_decisions import WHY, withdraw
from tests.helpers import one_step, write

MARKUP = "[red]\x1b[2J"


@pytest.fixture(autouse=True)
def _database(app):
    app.facts.get("the tables exist")


def test_facts_are_written_by_version_and_shown_as_text(cli, app):
    assert (
        cli("fact", "put", MARKUP, "-5", "--expected-version", 0, "--by", "ana", "--json").json()["value"]
        == -5
    )
    cli("fact", "put", MARKUP, "1", "--expected-version", 0).refused(3, "at version 1, not 0")
    cli("fact", "put", "a", "1", "b=", "2", "--expected-version", 0).refused(2, "--expect b==N")
    cli("fact", "put", "a", "--versoin", "--expected-version", 0).refused(2, "No such option: --versoin")
    assert cli("fact", "put", "a", "1", "b=", "2", "--expected-version", 0, "--expect", "b==0").code == 0
    cli("fact", "get", "a", "--after-version", 1, "--timeout", "10ms").refused(1, "not passed version 1")

    assert [each["by"] for each in cli("fact", "history", MARKUP, "--json").json()] == ["ana"]
    assert "[red]\\x1b[2J" in cli("facts").out
    assert (cli("facts", "--count").out, "never written" in cli("fact", "get", "c").out) == ("3\n", True)


def test_a_typed_fact_needs_its_application(cli):
    write(
        "depot.py",
        "from datetime import date\nfrom orchestrator import *\napp = Orchestrator(facts={'*': date})",
    )
    put = "fact", "put", "due", "--expected-version"

    assert cli(*put, 0, '"2027-01-11"', "--app", "depot.py", "--json").json()["value"] == "2027-01-11"
    cli(*put, 1, '"soon"', "--app", "depot.py").refused(2, "fact 'due'")
    cli(*put, 1, '"soon"').refused(3, "--app")


def test_the_exit_code_of_a_claim_says_who_has_won(cli):
    assert [cli("marker", "claim", "job", agent).code for agent in ("ana", "ben")] == [0, 3]
    assert "winner of job is ben" in cli("marker", "release", "job", "ana").out
    assert "ben" in cli("markers").out


def test_a_vote_is_opened_escalated_answered_and_explained(cli):
    voters = "--voter", "ana=2", "--voter", "ben", "--voter", "cy"
    assert (
        "'ana', 'ben', 'cy'"
        in cli("decision", "vote", "v", *voters, "--timeout", "1m", "--default", "escalate").out
    )
    cli("decision", "cast", "v", "dee", "yes").refused(3, "'dee' is not one of the voters")
    for voter, choice in (("ana", "yes"), ("ben", "-1"), ("cy", "-1")):
        assert cli("decision", "cast", "v", voter, choice, "--reason", MARKUP).code == 0

    assert "decision v" in cli("escalations").out
    assert "are tied at 2" in cli("escalations", "v@d5").out
    assert (
        cli("resolve", "v@d5", "complete", "--result", '"yes"', "--reason", "ok", "--json").json()["choice"]
        == "yes"
    )
    assert "votes -1, with weight 1" in cli("decision", "show", "v", "--wait").out
    assert cli("decision", "show", "v", "--json").json()["remarks"][1]["reason"] == MARKUP


def test_a_vote_takes_its_choices_and_its_rule_for_a_tie(cli, app):
    common = "--voter", "a", "--voter", "b", "--timeout", "1m", "--default", "escalate"
    assert (
        "choices"
        in cli("decision", "vote", "v", *common, "--choice", "1", "--choice", "no", "--tie-choice", "1").out
    )
    cli("decision", "vote", "w", *common, "--choice", "yes", "--choice", "no", "--tie-breaker", "1")
    cli("decision", "cast", "v", "a", "No").refused(2, "Did you mean 'no'")
    for words in ("v a 1", "w a yes", "w b no", "w 1 no"):
        assert cli("decision", "cast", *words.split()).code == 0

    assert [each.choice for each in app.decisions.list()] == [1, "no"]


def test_a_withdrawn_decision_is_listed_and_explained(cli, app):
    app.decisions.auction("load", timeout=60)
    withdraw(app, "load")

    assert "withdrawn" in cli("decisions", "--state", "withdrawn").out
    assert WHY in cli("decision", "show", "load", "--wait").out


def test_a_consensus_and_an_auction_take_their_flags(cli, app):
    for command in (
        "consensus c --member a --member b --proposal east --timeout 1m --authority boss",
        "propose c b west",
        "cast c a true --proposal west --term 1",
        "override c boss north --reason both-are-full",
        "auction l --timeout 1m --require size=2 --score cost=-1 --bidder 1 --bidder 2 --task t --subject 7",
        "bid l 1 9.5 --offer size=2",
        "bid l 2 10 --offer size=3",
        "decline l 1",
    ):
        assert cli("decision", *command.split()).code == 0
    cli("decision", "bid", "l", "3", "NaN").refused(2, "nan")

    assert [each["choice"] for each in cli("decisions", "--state", "decided", "--json").json()] == [
        "north",
        "2",
    ]
    assert app.claim(worker="2").input == 7


def test_views_and_triggers_are_looked_after_without_their_code(cli, make_app):
    view = View("tally")
    view.on("FactWritten")(lambda event, session: 1 / event.data["value"])
    view.reset(lambda session: None)
    app = make_app(views=[view], triggers=[Trigger(one_step(lambda ctx: None), on="jobs/*")])
    app.facts.put("k", 0, expected_version=0)
    app.drain()

    assert ("ZeroDivisionError" in cli("views").out, cli("doctor").code) == (True, 1)
    cli("view", "wait", "tally").refused(3, "has stopped")
    assert cli("view", "rebuild", "tally", "--json").json()["position"] == 0
    cli("view", "remove", "taly").refused(2, "Did you mean 'tally'")
    assert (cli("view", "remove", "tally", "--json").json(), "jobs/*" in cli("triggers").out) == ([], True)
    assert cli("untrigger", "saga", "--json").json() == []
