"""The console with narrower tokens, and behind a proxy."""

from playwright.sync_api import expect

from tests.console.conftest import confirm, go, press
from tests.http.servers import TOKEN


def test_it_works_behind_a_proxy_that_strips_a_prefix(visit, http, app, behind_nginx):
    run = app.enqueue("t", id="order/1")
    page = visit(behind_nginx(http), "runs/order%2F1", token=None)
    failed = []
    page.on("response", lambda answer: answer.status == 404 and failed.append(answer.url))
    page.get_by_label("Token").fill(TOKEN)
    press(page, "Sign in")
    press(page, "Cancel")
    confirm(page, "Cancel the run", reason="not needed")

    expect(page.locator("#status")).to_have_text("cancelled")
    assert (run.status().status, failed) == ("cancelled", [])
    assert [each["path"] for each in page.context.cookies()] == ["/sagas"]
    press(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()
    assert page.context.cookies() == []


def test_a_restricted_token_has_its_own_runs_and_may_signal(visit, http, app):
    ours, _ = app.enqueue("ours", id="our-run"), app.enqueue("theirs", id="their-run")
    page = visit(http, token=app.tokens.create("ana", ["read", "signal"], sagas=["ours"]))
    expect(page.get_by_role("navigation", name="Sections").get_by_role("link")).to_have_text(
        ["Runs", "Inbox", "Queues", "Decisions"]
    )
    expect(page.locator("main")).to_contain_text("our-run")
    expect(page.locator("main")).not_to_contain_text("their-run")
    go(page, "runs/their-run")
    expect(page.locator("main")).to_contain_text("restricted to the sagas 'ours'")

    go(page, "runs/our-run")
    expect(page.get_by_role("button", name="Cancel", exact=True)).to_be_disabled()
    press(page, "Signal")
    expect(confirm(page, "Send", name="go")).to_be_hidden()
    assert [each.actor for each in ours.events(type="SignalReceived")] == ["ana"]


def test_an_override_is_in_a_name_that_the_token_has_and_shows_both(visit, http, app):
    app.decisions.vote("v", voters=["a"], timeout=600, default="hold", authorities=["ceo", "cfo"])
    other = visit(http, "decisions/v", token=app.tokens.create("bo", ["read", "operate"]))
    expect(other.get_by_role("button", name="Override")).to_be_disabled()

    page = visit(http, "decisions/v", token=app.tokens.create("ana", ["read", "operate"], acts_as=["cfo"]))
    press(page, "Override")
    expect(page.get_by_role("dialog").get_by_role("option")).to_have_text(["cfo"])
    confirm(page, "Override", choice='"ship"', reason="now")
    expect(page.locator(".story")).to_contain_text("cfo via ana overrides")
