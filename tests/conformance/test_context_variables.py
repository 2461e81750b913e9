"""Which context variables user code starts from."""

import asyncio
import decimal
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar, copy_context

import pytest

from orchestrator import Permanent, Saga, View
from tests.helpers import PATIENCE_S, eventually, one_step

tenant = ContextVar("tenant", default=None)


def awaited(function):
    async def twin(*arguments):
        return function(*arguments)

    return twin


@pytest.mark.parametrize("kind", [lambda function: function, awaited], ids=["sync", "async"])
@pytest.mark.parametrize("how", ["worker", "run", "drain"])
def test_no_code_sees_what_earlier_code_has_set(make_app, kind, how):
    seen = []

    def noting(what, result=None):
        def code(ctx, *_):
            seen.append((what, tenant.get()))
            tenant.set(what)
            if what == "failing":
                raise Permanent("no")
            return result

        return kind(code)

    saga = Saga("saga")
    saga.step(noting("step"), name="a", when=noting("when", True)).compensate(noting("undo"))
    saga.step(noting("item"), name="b", each=noting("each", [1, 2]))
    saga.step(noting("failing"), name="c")
    app = make_app(saga)

    for _ in range(3):
        if how == "worker":
            with app.worker():
                app.start(saga).wait(PATIENCE_S)
        elif how == "run":
            app.run(saga)
        else:
            app.start(saga)
            app.drain()

    assert set(seen) == {(what, None) for what in ("when", "step", "each", "item", "failing", "undo")}
    assert tenant.get() is None


@pytest.mark.parametrize("kind", [lambda function: function, awaited], ids=["sync", "async"])
def test_a_step_sees_the_variables_of_whoever_works_and_not_of_whoever_starts(make_app, kind):
    saga = one_step(kind(lambda ctx: tenant.get()))
    app = make_app(saga)

    def main():
        tenant.set("caller")
        seen = [app.run(saga).result(), asyncio.run(app.arun(saga)).result()]
        with app.worker():
            tenant.set("starter")
            return [*seen, app.start(saga).result(PATIENCE_S)]

    assert copy_context().run(main) == ["caller"] * 3


@contextmanager
def setting():
    tenant.set("lifespan")
    yield


@asynccontextmanager
async def setting_async():
    tenant.set("lifespan")
    yield


@pytest.mark.parametrize("kind", [lambda function: function, awaited], ids=["sync", "async"])
@pytest.mark.parametrize("lifespan", [setting, setting_async])
def test_a_step_sees_what_the_lifespan_has_set(make_app, kind, lifespan):
    assert make_app(lifespan=lifespan).run(one_step(kind(lambda ctx: tenant.get()))).result() == "lifespan"
    assert tenant.get() is None


def test_a_steps_decimal_settings_are_its_own(app):
    def coarse(ctx):
        before, decimal.getcontext().prec = decimal.getcontext().prec, 2
        return before

    saga, own = one_step(coarse), decimal.getcontext().prec

    assert [app.run(saga).result(), app.run(saga).result(), decimal.getcontext().prec] == [own] * 3


def test_each_call_of_a_views_handler_starts_afresh_whatever_the_last_one_raised(make_app):
    view, seen = View("view"), []

    @view.on("RunStarted")
    def note(event, session):
        seen.append(tenant.get())
        tenant.set("handler")
        if len(seen) == 1:
            raise asyncio.CancelledError

    app = make_app(saga := one_step(lambda ctx: None), views=[view], lifespan=setting)
    app.start_many(saga, range(3))
    with app.worker():
        eventually(lambda: len(seen) == 4)

    assert seen == ["lifespan"] * 4
