"""No secret in an error reaches the database, a log record or a span, by whatever way the error comes."""

import gc
import io
import logging

import httpx2
import pytest
import sqlalchemy

from orchestrator import DefinitionError, InvalidInput, Orchestrator, Retry, Saga, StoreError, View
from tests.helpers import drained, one_step, write
from tests.serving.conftest import both, serve  # noqa: F401
from tests.serving.test_observing import spans  # noqa: F401

KEY, CARD = "hunter2x", "4111-1111"
URL = f"https://ana:{KEY}@shop.invalid/pay?api_key={KEY}"
SAID = f"{URL} refused {CARD}"
KEPT = "https://ana:***@shop.invalid/pay?api_key=*** refused [card]"
ONCE = {"retry": Retry(1), "on_failure": "skip"}


@pytest.fixture(autouse=True)
def _no_earlier_application():
    """An application's `redact` applies to the process's log until the application is collected."""
    gc.collect()


def cards(text):
    return text.replace(CARD, "[card]")


def stored(app):
    app.export(file := io.BytesIO())
    return file.getvalue().decode()


def is_clean(text):
    return KEY not in text and CARD not in text


def tangled(*_):
    try:
        try:
            raise OSError(SAID)
        except OSError as error:
            error.add_note(SAID)
            raise KeyError(SAID) from error
    except KeyError as error:
        raise ExceptionGroup(SAID, [error, ValueError(SAID)])  # noqa: B904


@both
def test_causes_notes_groups_and_hooks_are_redacted_everywhere(make_app, spans, caplog):  # noqa: F811
    caplog.set_level(logging.DEBUG, "orchestrator")
    saga = one_step(tangled, **ONCE)
    saga.on_end(tangled, retry=Retry(1))
    app = make_app(saga, redact=cards)

    error = drained(app, saga).status().steps["step"].error

    assert error.message == f"{KEPT} (2 sub-exceptions)"
    assert f"| OSError: {KEPT}\n    | {KEPT}\n" in error.traceback
    traced = "".join(span.to_json() for span in spans())
    for text in (stored(app), caplog.text, traced):
        assert is_clean(text)
        assert text.count(KEPT) >= 2


def test_a_secret_is_removed_before_a_long_text_is_cut(make_app):
    def step(ctx):
        raise ValueError("x" * 5_000 + SAID + " " + "y" * (1_999 - len(SAID) + len("https://ana:")))

    app = make_app(saga := one_step(step, **ONCE), redact=cards)

    assert "characters cut" in drained(app, saga).status().steps["step"].error.message
    assert is_clean(stored(app))


@pytest.mark.parametrize(("fault", "said"), [(int, "raised ValueError"), (len, "returned int")])
def test_a_redact_that_fails_withholds_the_text(make_app, caplog, fault, said):
    caplog.set_level(logging.DEBUG, "orchestrator")
    saga = one_step(lambda ctx: ctx.checkpoint("call", tangled), **ONCE)
    app = make_app(saga, redact=lambda text: fault(text) if CARD in text else text)

    error = drained(app, saga).status().steps["step"].error

    assert error.type == "ExceptionGroup"
    assert said in error.message
    assert is_clean(stored(app) + caplog.text)


def test_redact_must_be_a_function_and_is_its_applications_own(make_app):
    with pytest.raises(DefinitionError, match="redact= takes a function"):
        make_app(redact=True)
    make_app(redact=cards)
    app = make_app(saga := one_step(tangled, **ONCE))

    assert CARD in drained(app, saga).status().steps["step"].error.message


def test_a_views_error_is_redacted_in_its_status_and_in_the_log_record(make_app, caplog):
    view = View("takings")
    view.on("RunStarted")(lambda event, session: tangled())
    app = make_app(saga := one_step(lambda ctx: 1), views=[view], redact=cards)

    drained(app, saga)

    assert KEPT in app.view("takings").status().error
    [record] = [each for each in caplog.records if each.levelname == "ERROR"]
    assert f"OSError: {KEPT}" in caplog.text
    assert record.exc_info is None
    assert is_clean(repr(vars(record)))


def test_a_log_record_with_no_secret_keeps_its_exc_info(caplog):
    logging.getLogger("orchestrator").error("It failed: %s", error := OSError("down"), exc_info=error)

    assert caplog.records[0].exc_info[1] is error
    assert caplog.messages == ["It failed: down"]


def test_what_an_agent_reports_is_redacted(make_app, serve, spans):  # noqa: F811
    app = make_app(redact=cards)
    runs = [app.enqueue("task", retry=Retry(1)) for _ in range(3)]

    app.claim(worker="ana").fail(SAID)
    app.claim(worker="ana").fail(OSError(SAID))
    http = serve(app)
    http.do(f"/claims/{http.do('/claims', worker='bo')['id']}/fail", message=SAID)

    assert [run.status().steps["task"].error.message for run in runs] == [KEPT] * 3
    assert is_clean(stored(app) + "".join(span.to_json() for span in spans()))


@both
def test_a_databases_error_quotes_no_parameter(make_app, engine, sql):
    sql("CREATE TABLE logins (name TEXT NOT NULL, word TEXT UNIQUE)")
    sql("INSERT INTO logins VALUES ('ana', :word)", word=KEY)
    saga = Saga("logins")
    for name in ("bo", None):

        def step(ctx, name=name):
            try:
                ctx.checkpoint("add", lambda: sql("INSERT INTO logins VALUES (:a, :b)", a=name, b=KEY))
            except sqlalchemy.exc.IntegrityError:
                ctx.checkpoint("noted", lambda: 1)
                raise

        saga.step(step, name=str(name), **ONCE)
    app = make_app(saga)

    steps = drained(app, saga).status().steps

    assert "unique" in steps["bo"].error.message.lower()
    assert "INSERT INTO logins" in steps["None"].error.message
    assert is_clean(stored(app))


class Declined(Exception):
    def __init__(self, response):
        super().__init__(SAID, 402)
        self.code, self.response, self.raw = "card_declined", response, SAID.encode()
        self.details = {"sent": [["X-Api-Key", KEY]], "card": CARD, "tries": 2}


@both
def test_a_replayed_handler_gets_all_of_a_caught_error_but_its_secrets(make_app):
    calls, child = [], one_step(lambda ctx: None, name="notify")

    def pay():
        calls.append(1)
        raise Declined(httpx2.Response(402, json={"access_token": KEY, "why": f'"{SAID}"', "retry": False}))

    def step(ctx):
        try:
            ctx.checkpoint("pay", pay)
        except Declined as error:
            caught = error
        # The first pass gives the child other words than the second.
        ctx.call("notify", child, str(caught).replace(KEY, "").replace(CARD, ""))
        body = caught.response.json()
        return [list(caught.args), caught.code, caught.details, caught.raw.decode(), body]

    app = make_app(saga := one_step(step), child, redact=cards)

    assert drained(app, saga).status().steps["step"].result == [
        [KEPT, 402],
        "card_declined",
        {"sent": [["X-Api-Key", "***"]], "card": "[card]", "tries": 2},
        KEPT,
        {"access_token": "***", "why": f'"{KEPT}"', "retry": False},
    ]
    assert calls == [1]
    assert is_clean(stored(app))


@pytest.mark.parametrize(
    "options",
    [
        {"archive": f"https://{KEY}@files.invalid/a"},
        {"artifacts": f"az://files/a?sig={KEY}"},
        {"url": f"postgresql://ana:{KEY}@db/shop".encode()},
        {"retention": URL},
    ],
)
def test_our_own_refusals_do_not_repeat_a_url(options):
    with pytest.raises((InvalidInput, DefinitionError, StoreError)) as raised:
        Orchestrator(**options)

    assert KEY not in repr(raised.value)


@pytest.mark.parametrize("where", ["fail()", "app = Orchestrator(sagas=[saga], lifespan=fail, redact=cards)"])
def test_the_command_line_prints_no_secret_from_an_import_or_a_lifespan(cli, where):
    source = f"""
        from orchestrator import Orchestrator, Saga
        from tests.safety.test_redaction import SAID, cards

        def fail(*_):
            raise OSError(SAID)

        saga = Saga("s")
        saga.step(lambda ctx: 1, name="a")
        other = Orchestrator(redact=cards) if {where == "fail()"} else None
        {where}
    """
    write("shop.py", source)

    done = cli("run", "shop.py", "s")

    assert KEPT in done.err
    assert is_clean(done.out + done.err)
