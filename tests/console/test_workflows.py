"""Workflows and entities in the console, in Chromium."""

import re
from contextlib import suppress

from playwright.sync_api import expect

from orchestrator import Retry, StepFailed, step, testing, workflow
from tests.console.conftest import confirm, go, press
from tests.helpers import drained, one_step
from tests.http.carts import carts, reserve
from tests.http.servers import segment

MARKUP = "<img src=x onerror=alert(1)>/a:b"


@step(retry=Retry(max_attempts=2, initial_delay=0))
def charge(ctx, cents):
    if ctx.attempt == 1:
        raise ConnectionError("bank is down")
    return {"held": reserve(ctx, "money"), "cents": cents}


@workflow
def nothing(ctx):
    pass


@workflow
def order(ctx):
    reserve(ctx, MARKUP)
    ctx.commit()
    ctx.publish(MARKUP, MARKUP)
    with suppress(StepFailed):
        reserve(ctx, "bad")
    ctx.gather([reserve.start(ctx, "a"), charge.start(ctx, 2**70)])
    ctx.call(nothing)
    reserve(ctx, "last")
    return ctx.select("approve", "reject").source


def call(page, name):
    return page.locator(f'.call[data-step="{name}"]')


def test_calls_are_shown_in_order_side_by_side_and_nested(visit, http, app):
    run = app.run(order, id="r")
    page = visit(http, "runs/r")
    rows = page.locator(".viewport > .calls > li")

    expect(rows).to_have_text(
        [
            re.compile(r"^reserve\(item=.*completed · final$"),
            re.compile("^Commit"),
            f'Published {MARKUP} "{MARKUP}"',
            'reserve#2(item="bad") → Permanent: sold outcompensated',
            re.compile(r"^2 at the same time:reserve#3.*charge.*2 attempts.*reserve#4"),
            re.compile("^Child run r/.*completed$"),
            re.compile("^reserve#5"),
            "First of signal approve, signal rejectwaiting",
        ]
    )
    left, right, inner = (call(page, name).bounding_box() for name in ("reserve#3", "charge", "reserve#4"))
    assert left["y"] == right["y"] < inner["y"] and left["x"] < right["x"] < inner["x"]
    expect(page.get_by_label("Published values")).to_contain_text(MARKUP)
    expect(page.locator("main img")).to_have_count(0)
    call(page, "charge").click()
    expect(page.locator("#step pre").first).to_contain_text(f'"cents": {2**70}')
    expect(page.locator("#step tbody tr")).to_contain_text(["bank is down", "completed"])

    run.cancel("no")
    app.drain()
    expect(call(page, "reserve#5").locator("small")).to_have_text("compensated")
    expect(rows.last).to_contain_text("cancelled")
    expect(rows).to_have_count(8)
    call(page, "reserve#5").click()
    press(page.locator("#step"), "undo 1")
    expect(call(page, "reserve#5").locator("small")).to_have_text("compensating")
    page.get_by_role("slider").fill(str(run.events(type="WorkCommitted")[0].version))
    expect(rows).to_have_count(2)
    expect(page.get_by_label("Published values")).to_have_count(0)


def test_a_graph_lists_the_calls_of_its_steps(visit, http, app):
    drained(app, one_step(lambda ctx: reserve(ctx, "a")), id="r")
    page = visit(http, "runs/r")

    expect(page.locator(".node")).to_have_count(1)
    expect(page.get_by_label("Calls", exact=True)).to_contain_text("Step 'step'reserve")
    call(page, "reserve").click()
    expect(page.locator("#step")).to_contain_text("held a")


def test_many_calls_are_paged_and_searched(visit, http, app, monkeypatch):
    monkeypatch.setattr("orchestrator.console.call_list.PAGE", 25)

    @workflow
    def many(ctx):
        for number in range(60):
            reserve(ctx, f"item {number}.")

    drained(app, many, id="r")
    page = visit(http, "runs/r")
    names, pages = page.locator(".call strong"), page.get_by_label("Pages of calls")

    expect(pages).to_contain_text("36 to 60 of 60")
    page.mouse.wheel(0, 300)
    expect(call(page, "reserve#60")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    pages.get_by_role("link", name="Earlier").click()
    expect(names.first).to_have_text("reserve#11")
    page.get_by_label("Find a call").fill("ITEM 7.")
    page.keyboard.press("Enter")
    expect(names).to_have_text(["reserve#8"])
    go(page, "runs/r?step=reserve%2340")
    expect(pages).to_contain_text("30 to 54 of 60")
    expect(page.locator("#step")).to_contain_text("held item 39.")


def test_each_round_of_a_continued_run_can_be_seen_after_compaction(visit, http, app):
    @workflow
    def monthly(ctx, month: int):
        reserve(ctx, f"month {month}")
        if month < 3:
            ctx.publish("paid", month)
            ctx.continue_as_new(month + 1)

    drained(app, monthly, 1, id="r")
    assert app.compact(0).runs == 1
    page = visit(http, "runs/r")
    expect(page.get_by_label("Published values").locator("td")).to_have_text(["paid", "2"])

    for month, button in (
        (3, "← Round before"),
        (2, "← Round before"),
        (1, "Round after →"),
        (2, "Round after →"),
    ):
        expect(page.get_by_label("Rounds")).to_contain_text(f"Round {month} of 3")
        expect(page.locator(".call")).to_contain_text([f"month {month}"])
        press(page, button)
    expect(page.get_by_label("History")).to_contain_text("Now.")


def test_an_entity_is_found_followed_and_called(visit, serve, make_app):
    app = make_app(entities=[carts(), carts("basket")])
    for number in range(55):
        app.entity("basket", f"{number:02}").send("hold")
    app.entity("cart", MARKUP).send("hold", id="holder")
    page = visit(serve(app), "entities", app.tokens.create("ana", ["read", "operate"]))
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(50)
    page.get_by_role("link", name="Next page").click()
    expect(rows).to_have_count(6)
    page.get_by_label("Kind", exact=True).fill("cart")
    page.get_by_label("Key begins with").fill("<img")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(1)
    page.get_by_role("link", name=MARKUP).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)

    press(page, "Send a call")
    expect(confirm(page, "Send", input="7")).to_contain_text("string")
    confirm(page, "Send", input='"book"')
    queue = page.get_by_label("Queue", exact=True).locator("tbody tr")
    expect(queue).to_contain_text(["holdrunning", "addwaiting"])
    press(page, "Send a call")
    confirm(page, "Send", input='"pen"', delay="1h")
    expect(page.locator("#toast")).to_contain_text("after 1h")
    app.get("holder").signal("go")
    testing.advance(app, 3600)
    app.drain()

    expect(page.get_by_label("State")).to_contain_text('"items": [ "book", "pen" ]')
    expect(page.get_by_label("Events", exact=True).locator(".data").first).to_have_text(
        '{"items":["book","pen"]}'
    )
    expect(page.locator("main img")).to_have_count(0)
    page.get_by_label("Earlier calls").get_by_role("link").first.click()
    expect(page.get_by_label("Why it has this status")).to_contain_text("by ana")
    link = page.get_by_role("link", name=f"cart {MARKUP}")
    expect(link).to_have_attribute("href", re.compile(re.escape(segment("cart:<img"))))
