"""Steps that book things and note what they do, for the tests of workflows and entities."""

from orchestrator import Permanent, Retry, step
from tests.helpers import eventually

ONCE = Retry(max_attempts=1)


class Booking:
    """`book` and the async `abook` fail for what begins with "bad". `log` has their effects and undos."""

    def __init__(self):
        self.log = log = []

        def book(ctx, what: str) -> str:
            if what.startswith("bad"):
                raise Permanent(what)
            log.append(what)
            return what

        async def abook(ctx, what: str) -> str:
            return book(ctx, what)

        def hold(ctx):
            """Runs until it is asked to stop."""
            eventually(lambda: ctx.cancelled)

        self.book, self.abook, self.hold = step(book), step(abook), step(hold)
        for each in (self.book, self.abook):
            each.compensate(lambda ctx, result, what: log.append(f"undo {what}"))


def drain_elsewhere(make_app, *sagas, **options):
    """Drains with an application that has no function in memory, and so must replay."""
    with make_app(*sagas, **options) as app:
        app.drain()
