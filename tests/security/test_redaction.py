"""No secret in an error reaches the database, a log record or a span, by whatever way the error comes."""

import gc
import io
import logging
import subprocess
import sys

import httpx2
import pytest
import sqlalchemy

from orchestrator import (
    DefinitionError,
    InvalidInput,
    LimitExceeded,
    Orchestrator,
    Retry,
    RunFailed,
    Saga,
    StoreError,
    View,
    redaction,
)
from orchestrator.saga.codec import ANY_JSON
from orchestrator.worker.failure_conversion import failure_of
from tests.helpers import drained, one_step, write
from tests.http.conftest import (
    both,
    serve,  # noqa: F401
)
from tests.http.test_observability import spans  # noqa: F401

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
        return [list(caught.args), caught.code, caught.details, hasattr(caught, "raw"), body]

    app = make_app(saga := one_step(step), child, redact=cards)

    assert drained(app, saga).status().steps["step"].result == [
        [KEPT, 402],
        "card_declined",
        {"sent": [["X-Api-Key", "***"]], "card": "[card]", "tries": 2},
        False,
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
        from tests.security.test_redaction import SAID
        from tests.security.test_redaction import cards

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


def replaying(fail, handle):
    """Gives a saga whose step handles a caught error in its second pass."""

    def step(ctx):
        try:
            ctx.checkpoint("call", fail)
        except Exception as error:
            caught = error
        ctx.sleep("pause", 0.001)
        return handle(caught)

    return one_step(step, **ONCE)


def finished(make_app, saga, **options):
    app = make_app(saga, **options)
    return app, app.run(saga).status()


def test_a_caught_error_loses_what_is_secret_by_its_place(make_app):
    def fail():
        try:
            subprocess.run([sys.executable, "-Sc", "exit(1)", "--password", KEY, "-v"], check=True)
        except subprocess.CalledProcessError as error:
            detail = [{"loc": ["body"], "msg": "Field required", "input": {"card": CARD}}]
            error.response = httpx2.Response(422, json={"detail": detail, "auth": {"pin": 8675309123}})
            raise

    app, status = finished(make_app, replaying(fail, lambda e: [e.returncode, e.response.json()["detail"]]))

    assert status.steps["step"].result == [1, [{"loc": ["body"], "msg": "Field required", "input": "***"}]]
    assert is_clean(stored(app))
    assert "8675309123" not in stored(app)


class Throttled(Exception):
    def __init__(self, retry_url):
        super().__init__("invalid_token", "expired")
        self.retry_url, self.next_token, self.message = retry_url, "c17", retry_url


def throttled(url):
    def fail():
        raise Throttled(url)

    return fail


def test_a_later_pass_gets_what_is_no_secret_unchanged(make_app):
    url = "https://shop.invalid/?country_code=DE&sort_key=name"
    saga = replaying(throttled(url), lambda e: [*e.args, e.retry_url, e.next_token])

    assert finished(make_app, saga)[1].steps["step"].result == ["invalid_token", "expired", url, "c17"]


def test_a_handler_that_needs_a_redacted_attribute_escalates(make_app):
    app, status = finished(make_app, replaying(throttled(URL), lambda e: [e.message, e.retry_url]))

    assert status.status == "escalated"
    assert "asks for 'retry_url'" in status.steps["step"].error.message
    assert is_clean(stored(app))


def test_a_failed_bulk_insert_keeps_its_message_and_its_cause(sql, engine):
    sql("CREATE TABLE notes (id INTEGER PRIMARY KEY, body TEXT)")
    rows = [{"id": min(number, 19_998), "body": f"{KEY}{number:250}"} for number in range(20_000)]
    with pytest.raises(sqlalchemy.exc.IntegrityError) as raised, engine.begin() as connection:
        connection.execute(sqlalchemy.text("INSERT INTO notes VALUES (:id, :body)"), rows)

    failure = failure_of(raised.value)

    assert "UNIQUE constraint failed: notes.id" in failure.message
    assert "sqlite3.IntegrityError: UNIQUE" in failure.traceback
    assert is_clean(failure.model_dump_json())


def test_only_an_error_whose_text_would_explode_is_held_back():
    class Rejected(Exception):
        def __str__(self):
            return "rejected"

    large, shared = Rejected(), []
    large.rows = [[str(number) * 100] for number in range(20_000)]
    assert failure_of(large).message == "rejected"
    large.rows.append(large.rows)
    assert failure_of(large).message == "rejected"

    for _ in range(40):
        shared = [shared, shared]
    (error := ValueError(shared)).__cause__ = OSError("disk full")
    assert "too large to print" in failure_of(error).message
    assert "OSError: disk full" in failure_of(error).traceback


def test_only_the_ends_of_a_huge_text_are_redacted(make_app, monkeypatch):
    read, app, huge = [], make_app(), "first\n" + "token " * 2_000_000 + "\nlast"
    monkeypatch.setattr(redaction, "without_credentials", lambda text: read.append(len(text)) or text)
    run = app.enqueue("task", retry=Retry(1))

    app.claim(worker="ana").fail(huge)
    with pytest.raises(LimitExceeded, match="A saga's name has 12,000,011 characters"):
        app.start(huge)
    with pytest.raises(InvalidInput, match="priority must be"):
        app.enqueue("task", priority=huge)

    message = run.status().steps["task"].error.message
    assert message.startswith("first\ntoken") and message.endswith("characters cut] last")
    assert sum(read) < 1_000_000


@pytest.mark.parametrize("shift", range(0, len(SAID), 7))
def test_no_part_of_a_secret_survives_at_the_edge_of_what_is_read(shift):
    edge = redaction.MAX_READ_CHARS // 2
    # The long value shrinks to a mask, which brings the edge into what is kept.
    before = f"password='{'p' * (edge - 12 - shift)}' "
    after = f" password='{'p' * (edge - 12 - shift)}'"
    texts = before + SAID + " " * 3 * edge + SAID + after, f"password='{KEY * edge}' refused"

    for text in texts:
        kept = redaction.masked(text, [cards], 4_000)
        assert "password='***" in kept
        assert not any(part in kept for part in ("ana:h", "=h", "2x", "411", "111 p"))


def test_redact_sees_our_own_errors_before_they_are_cut(make_app):
    def step(ctx):
        raise InvalidInput("x" * 994 + CARD + "y" * 3_000)

    _, status = finished(make_app, one_step(step, **ONCE), redact=cards)

    assert "x[card] [" in status.steps["step"].error.message


def test_our_own_messages_keep_a_runs_id(make_app, caplog):
    caplog.set_level(logging.DEBUG, "orchestrator")
    app = make_app(saga := one_step(lambda ctx: 1 / 0, retry=Retry(1)))

    with pytest.raises(RunFailed, match="Run 'reset-password:4711' is"):
        app.run(saga, id="reset-password:4711").result()

    assert "'reset-password:4711' failed" in caplog.text
    assert "***" not in caplog.text


def test_an_ordinary_value_is_encoded_without_a_walk_in_python(monkeypatch):
    rows = [{"id": number, "tags": ["a", None], "price": 1.5} for number in range(2_000)]
    monkeypatch.delattr("orchestrator.saga.codec.SizeEstimator")

    assert ANY_JSON.encode(rows, "The rows", 1 << 20) == rows
