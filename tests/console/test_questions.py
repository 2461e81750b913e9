"""Questions in the console, in Chromium."""

import re
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from typing import Annotated, Literal

from playwright.sync_api import expect
from pydantic import AfterValidator, BaseModel, Field

from orchestrator import Saga, workflow
from tests.console.conftest import go, press
from tests.helpers import declined, drained, one_step

MARKUP = "<img src=x onerror=alert(1)>"


class Carrier(Enum):
    POST = "post"
    COURIER = "courier"


class Address(BaseModel):
    town: str
    forward_to: "Address | None" = None


class Refund(BaseModel):
    """What the customer gets back."""

    cents: int = Field(gt=0, description=MARKUP)
    rate: float = 0.5
    fee: Decimal
    carrier: Carrier
    how: Literal["card", "voucher"] = "voucher"
    notify: bool = True
    note: str | None = "sorry"
    code: str | None = None
    on: date
    at: datetime
    opens: time
    until: datetime = datetime.fromisoformat("2030-01-02T03:04:05.678+02:00")
    sizes: list[int] = [1, 2]
    address: Address
    stops: list[Address] = []
    extra: dict[str, int] = {}


def asking(app, id, text="Ship it?", **options):
    def ask(ctx):
        answer = ctx.ask(text, **options)
        return [repr(answer.value), answer.by, answer.reason]

    return drained(app, one_step(ask, name=id), id=id)


def card(page, run_id):
    return page.get_by_role("article", name=re.compile(f"^{run_id}@q"))


def given(run):
    [ended] = run.events(type="WaitEnded")
    return ended.data["answer"]


def test_the_inbox_has_questions_beside_escalations_and_a_yes_or_no_is_one_press(visit, http, app):
    subject = {"order": 2**70, MARKUP: f"Dear Ana,\n{MARKUP}"}
    yes = asking(app, "yes", MARKUP, subject=subject, approvers=["ana", "ben"], timeout=3600)
    no = asking(app, "no", subject="word " * 5000 + "THE END")
    drained(app, one_step(declined, on_failure="escalate"))
    page = visit(http, token=app.tokens.create("ana", ["read", "signal"]))
    expect(page.get_by_role("link", name="Inbox")).to_have_text("Inbox 3")
    expect(page.locator(".notice.waiting")).to_contain_text("2 questions wait for an answer")
    page.get_by_role("link", name="See the questions").click()

    first, second = card(page, "yes"), card(page, "no")
    expect(page.get_by_label("Escalations").get_by_role("article")).to_contain_text("declined")
    expect(first.get_by_role("heading")).to_have_text(MARKUP)
    expect(first).to_contain_text(re.compile(r"in run yes on .*Only ana or ben may answer until \w+ \d"))
    assert first.locator("dd").all_inner_texts() == [str(2**70), subject[MARKUP]]
    expect(second).not_to_contain_text("THE END")
    press(second, "Show all 25,007 characters")
    expect(second).to_contain_text("THE END")
    expect(page.locator("main img")).to_have_count(0)

    first.get_by_label("Reason").fill("in stock")
    first.get_by_label("Reason").press("Enter")
    press(second, "No")
    expect(second).to_contain_text("ana answered No.")
    assert [each.run_id for each in app.questions()] == ["yes"]
    press(first, "Yes")
    expect(page.get_by_role("link", name="Inbox")).to_have_text("Inbox 1")
    app.drain()
    assert (yes.result(0), no.result(0)) == (["True", "ana", "in stock"], ["False", "ana", ""])
    press(first, "Dismiss")
    expect(page.locator(".question")).to_have_count(1)


def test_a_form_is_made_from_a_model_and_keeps_a_wrong_answer(visit, http, app):
    run = asking(app, "r", type=Refund)
    page = visit(http, "inbox", timezone_id="America/St_Johns", viewport={"width": 360, "height": 700})
    form = card(page, "r")

    def field(label, within=form):
        return within.get_by_label(label, exact=True)

    expect(form).to_contain_text("What the customer gets back.")
    expect(field("Cents")).to_have_accessible_description(f"{MARKUP}. A whole number, above 0.")
    typed = {"Cents": "lots", "Fee": "0.10", "Note": "", "Town": "Leeds", "Extra": "{boxes"}
    for label, text in (typed | {"On": "2030-07-01", "At": "2030-07-01T09:30", "Opens": "08:15"}).items():
        field(label).fill(text)
    field("Carrier").select_option("courier")
    field("No").check()
    field("Forward to").check()
    field("Town").nth(1).fill("York")
    for number, town in enumerate(["Hull", "Bath"], 1):
        press(form, "Add to Stops")
        page.keyboard.type(town)
        expect(field("Town", form.get_by_role("group", name=f"Stops {number}"))).to_have_value(town)
    press(form, "Remove Stops 1")
    press(form, "Remove Sizes 1")
    expect(field("Until")).to_have_value("2030-01-02T03:04:05")
    assert page.evaluate("document.documentElement.scrollWidth") == 360

    press(form, "Answer")
    expect(form.get_by_role("alert")).to_contain_text("Extra is not JSON")
    field("Extra").fill('{"boxes": 2}')
    press(form, "Answer")
    expect(form.get_by_role("alert")).to_contain_text("cents: 'lots' is not of type 'integer'")
    assert len(app.questions()) == 1
    field("Cents").fill(str(2**70))
    press(form, "Answer")
    expect(form).to_contain_text("admin answered")
    assert given(run)["value"] == {
        "cents": 2**70,
        "rate": 0.5,
        "fee": "0.10",
        "carrier": "courier",
        "how": "voucher",
        "notify": False,
        "note": None,
        "extra": {"boxes": 2},
        "on": "2030-07-01",
        "at": "2030-07-01T09:30:00-02:30",
        "opens": "08:15:00",
        "address": {"town": "Leeds", "forward_to": {"town": "York"}},
        "stops": [{"town": "Bath"}],
        "until": "2030-01-02T03:04:05.678000+02:00",
        "sizes": [2],
    }
    app.drain()
    assert run.status().status == "completed"


def test_an_answer_may_be_a_plain_value_or_typed_as_json(visit, http, app):
    types = {"choice": Literal[1, "1", "two"], "number": float, "text": str, "union": int | list[int]}
    runs = [asking(app, name, type=each) for name, each in types.items()]
    page = visit(http, "inbox")
    card(page, "choice").get_by_label("Answer").select_option(index=2)
    card(page, "number").get_by_label("Answer").fill("-.50")
    card(page, "union").get_by_label("Answer").fill("[1, 2]")
    press(text := card(page, "text"), "Answer")
    expect(text.get_by_role("alert")).to_have_text("The answer is empty.")
    press(text, "Type JSON instead")
    text.get_by_label("Answer").fill('""')

    for name in types:
        press(card(page, name), "Answer")
        expect(card(page, name)).to_contain_text("admin answered")
    assert [given(run)["value"] for run in runs] == ["1", -0.5, "", [1, 2]]


def test_typing_outlasts_refreshes_and_a_colleagues_answer_is_reported(visit, http, app):
    asking(app, "first")
    run = asking(app, "second", type=date)
    page = visit(http, "inbox", locale="en-US")
    mine = card(page, "second")
    mine.get_by_label("Reason").fill("my reason")
    go(page, "runs/second")
    expect(page.locator("#status")).to_be_visible()
    expect(mine.get_by_label("Reason")).to_have_value("my reason")
    go(page, "inbox")
    expect(page.locator(".question")).to_have_count(2)
    mine.get_by_label("Answer").press_sequentially("0701")

    app.questions()[0].answer(True, by="ben", reason=MARKUP)
    expect(card(page, "first")).to_contain_text(f"ben has already answered Yes: {MARKUP}")
    card(page, "first").get_by_role("button", name="Dismiss").dispatch_event("click")
    expect(card(page, "first")).to_have_count(0)
    page.keyboard.type("2030")
    expect(mine.get_by_label("Answer")).to_have_value("2030-07-01")

    def answer_first(route):
        app.questions()[0].answer("2031-01-01", by="cy")
        route.continue_()

    page.route("**/answer", answer_first)
    press(mine, "Answer")
    expect(mine).to_contain_text('cy has already answered "2031-01-01". Your answer was not used.')
    expect(mine.get_by_label("Reason")).to_have_value("my reason")
    assert given(run)["by"] == "cy"


def test_only_an_approver_gets_a_form(visit, http, app):
    run = asking(app, "r", approvers=["cfo", "ceo", "cto"])
    for name, options, why in [
        ("bo", {"scopes": ["read", "operate"]}, "signed in as bo, who is not one of the approvers"),
        ("cfo", {"scopes": ["read"]}, "neither the scope 'signal' nor 'operate'"),
    ]:
        shown = card(visit(http, "inbox", app.tokens.create(name, **options)), "r")
        expect(shown).to_contain_text(why)
        expect(shown.get_by_role("button")).to_have_count(0)

    asking(app, "hidden")
    token = app.tokens.create("ana", ["read", "signal"], acts_as=["cto", "ceo"], sagas=["r"])
    shown = card(page := visit(http, "inbox", token), "r")
    expect(page.get_by_role("link", name="Inbox")).to_have_text("Inbox 1")
    expect(shown.get_by_role("option")).to_have_text(["ceo", "cto"])
    shown.get_by_label("Answer as").select_option("cto")
    press(shown, "Yes")
    expect(shown).to_contain_text("cto answered Yes")
    assert given(run)["by"] == "cto"


def test_a_runs_page_has_its_descendants_questions_and_shows_a_refusal(visit, http, make_app):
    def is_even(number):
        assert number % 2 == 0, "pairs only"
        return number

    child = one_step(lambda ctx: ctx.ask("How many?", type=Annotated[int, AfterValidator(is_even)]).value)
    parent = Saga("parent")
    parent.step(lambda ctx: ctx.gather([ctx.spawn("kid", child, None)]), name="manage")
    parent.step(lambda ctx: ctx.ask("Go on?").value, name="own", after=[])
    app = make_app(parent, child)
    run = drained(app, parent, id="r")
    asking(app, "other")
    page = visit(http, "runs/r")
    expect(page.locator(".question")).to_have_count(2)
    asked = page.locator(".question", has_text="How many?")

    asked.get_by_label("Answer").fill("3")
    press(asked, "Answer")
    expect(asked).to_contain_text("admin answered 3")
    app.drain()
    page.evaluate("dispatchEvent(new Event('actionsent'))")
    expect(asked.filter(has_text="pairs only").get_by_label("Answer")).to_have_value("3")
    asked.get_by_label("Answer").fill("4")
    press(asked, "Answer")
    expect(asked).to_contain_text("admin answered 4")

    run.cancel()
    expect(card(page, "r")).to_contain_text("no longer asked")
    press(page, "The event before")
    expect(page.locator(".question")).to_have_count(0)


def test_a_workflows_calls_include_its_questions(visit, http, app):
    @workflow
    def ship(ctx):
        ctx.ask("Ship it?")
        ctx.ask(MARKUP)

    app.run(ship, id="r")
    app.questions()[0].answer(True, by="ana")
    app.drain()
    expect(visit(http, "runs/r").locator(".call.wait")).to_have_text(
        [re.compile(r"^Ask: Ship it\?ana answered true after"), f"Ask: {MARKUP}waiting"]
    )


def test_questions_have_pages_and_filters_of_their_own(visit, http, app):
    app.start_many(one_step(lambda ctx: ctx.ask("Ship it?").value), [None] * 26)
    asking(app, "last")
    page = visit(http, "inbox")
    expect(page.locator(".question")).to_have_count(25)
    page.get_by_role("link", name="Next page").click()
    expect(page.locator(".question")).to_have_count(2)
    page.get_by_label("Saga", exact=True).fill("saga")
    page.keyboard.press("Enter")
    expect(page.locator(".question")).to_have_count(25)
    go(page, "inbox?error_type=Permanent")
    expect(page.get_by_role("main")).to_contain_text("No question or escalation matches")
