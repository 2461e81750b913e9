"""The console, in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect

from orchestrator import Breaker, LeaseLost, Permanent, Refused, Retry, Saga
from tests.conformance import test_real_graphs as graphs
from tests.console.conftest import confirm, go, press
from tests.helpers import PATIENCE_S, chain, declined, drained, eventually, one_step, recording
from tests.http.servers import TOKEN, for_agents, segment

ESCALATING = one_step(declined, on_failure="escalate")
PAGES = "overview", "runs", "inbox", "workers", "queues", "decisions", "facts"


def shows(page, **statuses):
    for step, status in statuses.items():
        expect(page.locator(f'[data-step="{step}"] small')).to_have_text(status)


def test_a_run_is_followed_live_into_its_undo(visit, http, app):
    app.start(for_agents(), id="order/1")
    page = visit(http, "runs/order%2F1")
    shows(page, draft="ready", check="pending")

    draft = app.claim(worker="ann")
    shows(page, draft="running")
    draft.complete({"words": 2**70})
    app.claim(worker="bob").fail("too short", permanent=True)
    app.claim(worker="bob").complete()
    undo = app.claim(worker="ann")
    shows(page, draft="compensating", check="compensated")
    expect(page.locator(".link.undo.compensating")).to_have_count(1)
    undo.complete()

    expect(page.locator("#status")).to_have_text("compensated")
    expect(page.get_by_label("Why it has this status")).to_contain_text("too short")
    expect(page.locator(".tracks .worker")).to_have_text(["ann2 attempts", "bob2 attempts, 1 failed"])
    page.locator('[data-step="draft"]').click()
    expect(page.locator("#step")).to_contain_text(str(2**70))


def test_the_slider_moves_the_whole_page_back_through_an_undo(visit, http, app):
    run = drained(app, recording([], chain("abc"), fail="c"), id="r")
    page, last = visit(http, "runs/r"), run.status().version
    slider, why = page.get_by_role("slider"), page.get_by_label("Why it has this status")
    expect(page.locator(".link.undo")).to_have_count(2)

    for version in range(last - 1, last - 12, -1):
        slider.press("ArrowLeft")
        expect(page.locator("tr.current")).to_contain_text(f"{version}. {run.events()[version - 1].type}")
        then = run.replay(at=version)
        expect(page.locator("#status")).to_have_text(then.status)
        shows(page, **{name: step.status for name, step in then.steps.items()})
    slider.fill("4")
    expect(page).to_have_url(re.compile(r"at=4$"))
    page.reload()
    shows(page, a="completed", b="pending")
    expect(page.locator(".link.undo, .bar.failed")).to_have_count(0)
    expect(why).not_to_contain_text("says no")
    expect(page.get_by_role("button", name="Cancel")).to_have_count(0)
    press(page, "Live")
    expect(why).to_contain_text("says no")


def test_escalations_are_resolved_singly_and_in_bulk(visit, http, app):
    runs = [drained(app, ESCALATING, id=name) for name in "abc"]
    page = visit(http, "escalations", app.tokens.create("ana", ["read", "operate"]))
    first = page.get_by_role("article").first
    first.get_by_text("Report:").click()
    expect(first.get_by_role("cell", name="Permanent: declined")).to_be_visible()

    press(first, "Complete")
    dialog = confirm(page, "Complete", reason="by cheque", result="cheque")
    expect(dialog).to_contain_text("not JSON")
    confirm(page, "Complete", result=str(2**70))
    expect(page.get_by_role("article")).to_have_count(2)
    expect(page.get_by_role("main")).to_be_focused()
    page.get_by_label("Choose all").check()
    press(page, "Compensate 2")
    confirm(page, "Compensate", reason="obsolete")

    expect(page.get_by_role("main")).to_contain_text("Nothing waits for an operator")
    assert (runs[0].result(), [run.status().status for run in runs[1:]]) == (2**70, ["compensated"] * 2)
    assert {each.actor for each in app.events() if each.type == "EscalationResolved"} == {"ana"}


def test_an_operator_cannot_overrule_another_unseen(visit, http, app):
    run = drained(app, ESCALATING, id="r")
    ana, ben = (
        visit(http, "runs/r", app.tokens.create(name, ["read", "operate"])) for name in ("ana", "ben")
    )
    press(ben, "Cancel")
    press(ana, "Retry")
    expect(confirm(ana, "Retry", reason="the bank is back")).to_be_hidden()
    expect(ben.locator("#status")).to_have_text("running")

    dialog = confirm(ben, "Cancel the run", reason="give up")
    expect(dialog).to_contain_text("nothing was done")
    expect(dialog).to_contain_text("ana gave step 'step' a fresh set of attempts: the bank is back")
    expect(dialog.get_by_role("button")).to_have_text(["Look again"])
    assert run.status().status == "running"


def test_a_run_that_has_only_gone_on_can_be_cancelled_on_second_thought(visit, http, app):
    run = app.start(for_agents(), id="r")
    press(page := visit(http, "runs/r"), "Cancel")
    app.claim(worker="ann").complete()

    expect(confirm(page, "Cancel the run", reason="no")).to_contain_text("Only its tasks have moved")
    assert run.status().status == "running"
    confirm(page, "Cancel the run anyway")
    expect(page.locator("#status")).to_have_text("compensating")


def offers(page, *names):
    buttons = page.get_by_role("button", name=re.compile("^(Signal|Cancel|Rerun)$"))
    expect(buttons).to_have_text(list(names))


def test_a_run_offers_only_the_actions_that_the_engine_accepts(visit, http, app):
    saga = Saga("ship")
    saga.remote("pack", compensate=True)
    saga.remote("send", pivot=True)
    app.start(saga, id="pivoted")
    offers(page := visit(http, "runs/pivoted"), "Signal", "Cancel")
    app.claim(worker="ann").complete()
    app.claim(worker="ann")
    offers(page, "Signal")

    undoing = app.start(saga, id="undoing")
    app.claim(worker="ann").complete()
    undoing.cancel()
    with pytest.raises(Refused, match="being undone"):
        undoing.signal("go")
    go(page, "runs/undoing")
    expect(page.locator("#status")).to_have_text("compensating")
    offers(page)
    expect(page.get_by_label("History")).to_contain_text("compensation of step 'pack'")
    expect(page.get_by_role("row", name="UndoStarted")).to_contain_text("cancelled the run")


def test_a_compacted_run_that_a_late_result_has_reopened_offers_no_cancel(visit, http, app):
    saga = Saga("optional")
    saga.remote("try", compensate=True, on_failure="skip", retry=Retry(max_attempts=1))
    run = app.start(saga, id="r")
    lost = app.claim(worker="slow", lease=0.01)
    eventually(lambda: app.claim(worker="ann")).complete()
    assert app.compact(older_than=0).runs == 1
    with pytest.raises(LeaseLost):
        lost.complete("late")
    with pytest.raises(Refused, match="cannot be cancelled"):
        run.cancel()

    page = visit(http, "runs/r")
    expect(page.locator("#status")).to_have_text(run.status().status)
    assert run.status().ended_at is None
    expect(page.get_by_role("button", name="Cancel", exact=True)).to_have_count(0)


def test_in_bulk_a_busy_run_is_answered_on_second_thought_and_nobody_is_overruled(visit, http, app):
    saga = Saga("busy")
    saga.step(declined, on_failure="escalate")
    saga.remote("slow", after=[])
    busy, taken = drained(app, saga, id="busy"), drained(app, ESCALATING, id="taken")
    page = visit(http, "inbox")
    page.get_by_label("Choose all").check()
    press(page, "Skip 2")
    app.claim(worker="ann").complete()
    taken.signal("mine", by="ben")

    expect(dialog := confirm(page, "Skip", reason="obsolete")).to_contain_text("0 resolved, and 2 left alone")
    expect(confirm(page, "Skip anyway")).to_contain_text("1 resolved, and 1 left alone")
    expect(dialog).to_contain_text("ben sent signal 'mine'")
    assert (busy.status().status, taken.status().status) == ("completed", "escalated")
    page.evaluate("location.hash = '#/runs'")
    expect(dialog).to_be_hidden()


def test_a_run_leads_to_its_relatives_and_opens_without_its_archive(visit, http, make_app):
    child, saga = one_step(declined, name="child"), Saga("parent")
    saga.step(lambda ctx: "x" * 300_000, name="large")

    @saga.step
    def manage(ctx):
        ctx.spawn("kid", child, None)
        ctx.decision("v/1")

    app = make_app(saga, child)
    vote = app.decisions.vote("v/1", voters=["a"], timeout=0.01, default="escalate")
    run = drained(app, saga, id="r")
    assert vote.wait(PATIENCE_S).state == "escalated"
    page = visit(http, "runs/r?step=large")
    expect(page.locator(".notice.escalated")).to_contain_text("Decision v/1 waits for an operator")
    expect(page.get_by_label("Child runs")).to_contain_text("compensated")
    with page.expect_download() as download:
        page.get_by_role("link", name="Download").click()
    assert download.value.path().stat().st_size == 300_002

    run.cancel()
    app.drain()
    assert app.compact(older_than=0).runs
    shutil.rmtree("orchestrator.db-archive")
    page.reload()
    expect(page.get_by_role("main")).to_contain_text("Its history cannot be read")
    expect(page.get_by_label("Steps")).to_contain_text("manage")


def test_markup_does_nothing_on_any_page(visit, http, app):
    markup = """"'></title><img src=x onerror=alert(1)><script>alert(2)</script>"""

    def fails(ctx):
        raise Permanent(markup)

    saga, value = Saga(markup), {markup: markup, "tag": "img", "attributes": {"src": "x"}}
    saga.step(fails, name=markup, queue=markup, on_failure="escalate")
    drained(app, saga, value, id=markup, labels={"<b>": markup})
    app.enqueue("t", queue=markup)
    app.claim(markup, worker=markup, tags=[markup])
    app.facts.put(markup, value, expected_version=0)
    vote = app.decisions.vote(markup, voters=[markup, "b"], timeout=3600, default=value, subject=value)
    vote.cast(markup, value, reason=markup)
    page = visit(http, token=app.tokens.create("<i>ana</i>", ["read"]))

    for place in (*PAGES, *(f"{kind}/{segment(markup)}" for kind in ("runs", "decisions", "facts"))):
        go(page, place)
        expect(page.get_by_role("heading", level=1)).to_have_text(markup if "/" in place else place.title())
        expect(page.get_by_role("main")).to_contain_text(markup)
        expect(page.locator("main img, body script, body b, header i")).to_have_count(0)
    assert page.title() == f"{markup} · Sagas"


def test_the_filter_of_runs_is_in_the_url(visit, http, app):
    drained(app, ESCALATING, id="stuck", labels={"to": "Leeds"})
    app.start_many(for_agents(), [None] * 60, labels={"to": "York"})
    page = visit(http, "runs")
    rows = page.locator("tbody tr")
    expect(rows).to_have_count(50)
    page.get_by_role("link", name="Next page").click()
    expect(rows).to_have_count(11)

    page.get_by_label("Status").select_option("escalated")
    page.get_by_label("Labels").fill("to=Leeds")
    page.get_by_label("Started since").fill("1h")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(r"#/runs\?status=escalated&label=to%3DLeeds&since=1h$"))
    page.reload()
    expect(rows).to_contain_text(["stuck"])
    expect(rows).to_have_count(1)
    go(page, "runs?since=2020-01-01 09:30")
    expect(rows).to_have_count(50)
    go(page, "runs?since=whenever")
    expect(page.get_by_role("main")).to_contain_text("'whenever'")


def test_the_overview_warns_and_a_queue_is_paused_by_keyboard(visit, http, app):
    def down(ctx):
        raise ConnectionError

    breaker = Breaker("weather", failure_threshold=1, recovery_timeout=3600)
    drained(app, one_step(down, breaker=breaker, retry=Retry(max_attempts=1)))
    app.start(one_step(down, name="lonely", queue="night"))
    page = visit(http)
    expect(page.locator(".notice.fault")).to_contain_text("orchestrator worker")
    expect(page.get_by_label("Open breakers")).to_contain_text("weather")
    expect(page.get_by_label("Runs ended per minute")).to_contain_text("1 compensated")

    def tab_to(name):
        for _ in range(40):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.innerText") == name:
                return page.keyboard.press("Enter")
        pytest.fail(f"Tab never reaches {name}")

    tab_to("Queues")
    expect(page.get_by_role("cell", name="night", exact=True)).to_be_visible()
    tab_to("Pause night")
    page.keyboard.press("Enter")
    expect(page.get_by_role("button", name="Resume night")).to_be_focused()
    assert [each.name for each in app.queues() if each.paused] == ["night"]


def test_empty_pages_say_what_to_do_and_fit_a_phone_in_the_dark(visit, serve, app):
    server = serve(app, mount="/ops")
    page = visit(server, "facts", None, viewport={"width": 360, "height": 700}, color_scheme="dark")
    page.get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", level=1)).to_have_text("Facts")

    def each_page(*places):
        for place in places:
            go(page, place)
            expect(page.get_by_role("heading", level=1)).to_have_text(
                place.partition("/")[2] or place.title()
            )
            assert page.evaluate("document.documentElement.scrollWidth") == 360, place
            yield

    for _ in each_page(*PAGES, "entities"):
        expect(page.locator(".empty code, .empty a").first).to_be_visible()
    drained(app, ESCALATING, "long" * 100, id="r" * 200, labels={"k": "v" * 200})
    assert len(list(each_page(*PAGES, f"runs/{'r' * 200}"))) == 8
    dark = page.evaluate(colour := "getComputedStyle(document.body).backgroundColor")
    press(page, "Theme")
    assert (dark, page.evaluate(colour)) == ("rgb(16, 19, 25)", "rgb(244, 245, 248)")
    press(page, "Sign out")
    expect(page.get_by_label("Token")).to_be_visible()


def test_a_fan_out_of_10_000_items_is_one_box(visit, http, app):
    saga = one_step(
        lambda ctx: ctx.item == 77 and declined(ctx), each=lambda ctx: range(10_000), on_failure="skip"
    )
    app.run(saga, id="r")
    page = visit(http, "runs/r")

    expect(page.locator(".node")).to_have_text(["step9,999 completed1 skipped"])
    assert page.locator(".strip .skipped").bounding_box()["width"] >= 2
    assert page.locator("main *").count() < 1_500


@pytest.mark.skipif(not graphs.FOLDER.is_dir(), reason="the WfCommons graphs are not in ../shared/workflows")
def test_a_graph_of_1_001_steps_is_two_boxes_in_which_any_step_can_be_found(visit, http, app):
    after = graphs.read("seismology")
    app.run(recording([], after), id="r")
    page, wanted = visit(http, "runs/r"), list(after)[700]

    expect(page.get_by_label("Graph").get_by_role("heading")).to_have_text("1,001 steps")
    expect(page.locator(".node")).to_have_count(2)
    page.locator(".node").first.click()
    page.get_by_label("Find a step").fill(wanted)
    press(page.locator("#step"), wanted)
    expect(page.locator("#step pre")).to_have_text(f'"{wanted}"')
