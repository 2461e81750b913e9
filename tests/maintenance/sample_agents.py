"""Runs that stream, ask and spend, in each state that the stored format has for them."""

from contextlib import suppress

from pydantic import BaseModel

from orchestrator import BudgetExceeded, Retry, Saga, step, workflow

YEARS = 3_000_000_000
# More than a 32-bit column holds.
BYTES = 5_000_000_000

heard = []


class Verdict(BaseModel):
    dollars: int


@step(retry=Retry(2, initial_delay=0))
def draft(ctx, topic: str) -> str:
    """Its first attempt writes and spends, and then fails."""
    ctx.stream().write("no " if ctx.attempt == 1 else f"{topic} ")
    ctx.spend("tokens", 10)
    if ctx.attempt == 1:
        raise ConnectionError("the model hung up")
    return topic


@workflow
def writer(ctx, topic: str) -> str:
    ctx.spend("dollars", 0.1)
    return " ".join([*ctx.earlier_results.values(), draft(ctx, topic)])


@workflow
def editor(ctx) -> list:
    first = ctx.spawn("first", writer, "pens")
    text = ctx.gather([ctx.spawn("second", writer, "ink", after=[first], budget={"dollars": 1})])[0]
    ctx.stream().write(draft(ctx, text))
    ctx.spend("bytes", BYTES)
    with suppress(BudgetExceeded):
        ctx.spend("tokens", 1_000, upfront=True)
    approved = ctx.ask("Publish it?\0", subject=text, approvers=["ana", "ben"], timeout=YEARS)
    fee = ctx.ask("What is the fee?", type=Verdict)
    ctx.stream().write("done")
    return [approved.by, fee.value.dollars]


editor.on_question(lambda ctx, question: heard.append(question.question))

council = Saga("council")
council.on_escalation(lambda ctx, status: heard.append(status.error.type))


@council.step
def convene(ctx):
    ctx.decisions.consensus(ctx.run_id, members=["ana", "ben"], proposal="go", timeout=ctx.input)


SAGAS = writer, editor, council
SPENT = {"dollars": 0.2, "tokens": 60, "bytes": BYTES}
OUTPUT = ["pens ink ", "pens ink", "done"]


def output_of(run):
    return [chunk.value for chunk in run.stream(timeout=0)]


def answer(app, run_id, value, **options):
    [question] = app.questions(run=run_id)
    question.answer(value, **{"by": "ana"} | options)
    app.drain()


def populate(app):
    """Leaves the tree "published" ended, and the tree "reviewed" at its second question."""
    for name in ("published", "reviewed"):
        app.start(editor, id=name, budget={"tokens": 100, "bytes": 2 * BYTES})
        app.drain()
        answer(app, name, True, reason="it reads well")
    answer(app, "published", {"dollars": 5})


def escalate(app):
    """Leaves a consensus escalated, whose opener has ended, and has had its hook called."""
    app.start(council, 0.001, id="council")
    while not app.escalations(saga="council"):
        app.drain()
    app.drain()


def finish(app):
    heard.clear()
    answer(app, "reviewed", {"dollars": 5})

    for run in map(app.get, ("published", "reviewed")):
        assert (run.result(0), run.status().spent, output_of(run)) == (["ana", 5], SPENT, OUTPUT)
    assert heard == [] and app.verify().faults == []
