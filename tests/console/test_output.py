"""Output streams and spending in the console, in Chromium."""

import re

from playwright.sync_api import expect

from orchestrator import Retry, Saga, workflow
from tests.console.conftest import go, press

MARKUP = "<img src=x onerror=alert(1)>"


def writers(*names):
    saga = Saga("agents")
    for name in names:
        saga.remote(name, after=[], retry=Retry(initial_delay=0))
    return saga


def parts(page, name="output"):
    return page.get_by_label(f"Stream {name}").locator(".stream > div > *")


def test_streams_are_followed_live_and_shown_as_they_stood(visit, http, app):
    run = app.start(writers("draft", "check"), id="r")
    page = visit(http, "runs/r")
    expect(page.locator("#status")).to_have_text("running")
    draft, check = app.claim(worker="ann", lease=600), app.claim(worker="bob", lease=600)
    draft.stream().write_many(["Yes ", MARKUP])
    expect(parts(page)).to_have_text([f"Yes {MARKUP}"])
    early = run.status().version

    # From here on the page itself is not refreshed, so only the streams' own request can show a change.
    page.route(re.compile(r"/data/runs/r(\?|$)"), lambda route: None)
    check.stream().write({"score": 2**70})
    draft.stream().write_many(["your ", "refund"])
    check.stream(MARKUP).write("checking")
    score = f'{{"score":{2**70}}}'
    expect(parts(page)).to_have_text([f"Yes {MARKUP}", score, "your refund"])
    expect(parts(page, MARKUP)).to_have_text(["checking"])
    draft.fail("connection lost")
    expect(parts(page)).to_have_text([score])
    (again := app.claim(worker="ann", lease=600)).stream().write_many(["No", ","])
    expect(parts(page)).to_have_text([score, "No,"])
    expect(page.locator("main img")).to_have_count(0)

    again.complete()
    check.complete()
    page.unroute_all()
    page.reload()
    expect(page.locator("#status")).to_have_text("completed")
    assert [each.value for each in run.stream()] == [{"score": 2**70}, "No", ","]
    page.get_by_role("slider").fill(str(early))
    expect(parts(page)).to_have_text([f"Yes {MARKUP}"])
    expect(parts(page, MARKUP)).to_have_count(0)
    press(page, "Live")
    expect(parts(page)).to_have_text([score, "No,"])


def test_a_replay_that_writes_other_chunks_replaces_only_those(visit, http, app):
    words = ["Your refund ", "is ", "denied"]

    @workflow
    def reply(ctx):
        for word in words:
            ctx.stream().write(word)
        ctx.wait_for("go")

    run = app.run(reply, id="r")
    page = visit(http, "runs/r")
    expect(parts(page)).to_have_text(["Your refund is denied"])
    words[2] = "granted"
    run.signal("go")
    app.drain()
    expect(parts(page)).to_have_text(["Your refund is granted"])


def test_a_long_stream_is_bounded_and_its_events_share_a_row(visit, http, app):
    run = app.start(writers("draft"), id="r")
    claim = app.claim(worker="ann", lease=600)
    claimed = run.status().version
    for number in range(60):
        claim.stream().write_many([f"{number} ", "word " * 200])
        claim.spend("tokens", 10)
    claim.stream("rows").write_many(range(1000))
    page = visit(http, "runs/r")
    expect(page.get_by_label("Stream output")).to_contain_text("Only the end is shown")
    expect(parts(page, "rows")).to_have_text([str(each) for each in range(800, 1000)])

    for number in range(4):
        claim.stream().write("more " * 4000 + f"end {number}")
        claim.stream("rows").write_many([None] * 150 + [number])
        expect(parts(page)).to_contain_text(f"end {number}")
        expect(parts(page, "rows").last).to_have_text(str(number))
        assert len(parts(page).text_content()) <= 60_000 and parts(page, "rows").count() <= 400
    claim.complete()
    expect(page.locator("#status")).to_have_text("completed")
    shared = page.get_by_role("row", name="Output was written 69 times. The run spent 600 tokens.")
    expect(page.get_by_role("row", name="RunStarted")).to_be_visible()
    shared.get_by_role("button").click()
    expect(page.get_by_label("History")).to_contain_text("wrote 151 chunks to stream 'rows'")
    press(page, "The event before")
    expect(page).to_have_url(re.compile(f"at={claimed}$"))


@workflow
def helper(ctx, tokens: int):
    ctx.spend("tokens", tokens)
    if tokens == 100:
        ctx.call(helper, 500)


@workflow
def manager(ctx):
    ctx.spend("tokens", 50)
    ctx.spend(MARKUP, 0.004)
    ctx.gather([ctx.spawn("small", helper, 350, budget={"tokens": 400}), ctx.spawn("large", helper, 100)])


def test_spending_is_shown_against_the_budget_with_each_childs_share(visit, http, app):
    run = app.run(manager, id="r", budget={"tokens": 1200, "dollars": 2})
    app.run(helper, 7, id="over", budget={"tokens": 5})
    app.enqueue("t", id="free")
    page = visit(http, "runs/r")
    spending = page.get_by_label("Spending")

    totals = ["1,000 of 1,200 tokens200 left", "0 of 2 dollars2 left", f"0.004 {MARKUP}"]
    expect(spending.locator(".total")).to_have_text(totals)
    expect(spending.get_by_role("listitem")).to_have_text(
        [
            f"This run itself5%50 tokens, 0.004 {MARKUP}",
            re.compile(r"^r/large-\w+60%600 tokens$"),
            re.compile(r"^r/small-\w+35%350 of 400 tokens$"),
        ]
    )
    spending.get_by_role("link", name="r/large").click()
    expect(spending).to_contain_text("a budget higher up in the tree of run r")
    go(page, f"runs/r?at={run.events(type='Spent')[0].version}")
    expect(spending.locator(".total").first).to_contain_text("50 of 1,200 tokens")
    go(page, "runs/over")
    expect(spending).to_contain_text("2 over the budget")

    go(page, "runs")
    for name, text in {"r": "1,000 of 1,200 tokens", "over": "7 of 5 tokens", "free": ""}.items():
        row = page.get_by_role("row").filter(has=page.get_by_role("link", name=name, exact=True))
        expect(row.locator('[data-label="Spent"]')).to_have_text(text)
    go(page, "runs?saga=t")
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.get_by_role("columnheader", name="Spent")).to_have_count(0)
