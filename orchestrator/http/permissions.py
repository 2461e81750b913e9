"""This module has the building blocks with which a route declares who may call it.

A route names its *scopes*, of which the caller's access token needs one, and a *check*. Both are tested
before the request's body is read. The check concerns the route's subject, such as the run that the URL names.
It refuses a token that is restricted to other sagas or queues. Some checks also verify that the subject
exists, so that a large body is not read in vain.
"""

from collections.abc import Awaitable, Callable
from functools import partial

from starlette.concurrency import run_in_threadpool

from orchestrator.app.authorization import Access
from orchestrator.app.server_resources import Service

Scopes = tuple[str, ...]
# The last argument is the route's first path parameter, or an empty string if the route has none.
Check = Callable[[Service, Access, str], Awaitable[None]]

PUBLIC: Scopes = ()
READ: Scopes = ("read",)
# An external agent may look up what its work is about, but may not list runs or read the log.
READ_OR_WORK: Scopes = ("read", "work")
WORK: Scopes = ("work",)
WORK_OR_OPERATE: Scopes = ("work", "operate")
SIGNAL_OR_OPERATE: Scopes = ("signal", "operate")
OPERATE: Scopes = ("operate",)
ANY_SCOPE: Scopes = ("read", "work", "signal", "operate")


async def unrestricted_only(service: Service, access: Access, subject: str) -> None:
    """Refuses an access token that is restricted to certain sagas or queues.

    Use this check for data that all sagas and queues share.
    """
    access.require_unrestricted("use this route, which belongs to no one saga or queue")


async def checked_in_route(service: Service, access: Access, subject: str) -> None:
    """Accepts every access token, and leaves it to the route to enforce a token's limits on sagas and queues.

    The route must check whatever its request's body names, or filter what it returns.
    """


async def no_private_data(service: Service, access: Access, subject: str) -> None:
    """Accepts every token, for a route that returns nothing about any saga or queue."""


def _subject_check(check: Callable[[Access, str], object], *, must_exist: bool = False) -> Check:
    """Returns a permission check that calls `check` on a thread, with the id or name in the request's URL.

    The call is skipped for an access token that may use all sagas and queues, because it could only find that
    the id is unknown, which the route finds anyway. With `must_exist`, it is never skipped.
    """

    async def run(service: Service, access: Access, subject: str) -> None:
        if must_exist or access.caller.restriction is not None:
            await run_in_threadpool(check, access, subject)

    return run


holds_claim: Check = Service.check_claim
can_read_run = _subject_check(Access.run)
can_change_run = _subject_check(partial(Access.run, change=True), must_exist=True)
can_read_entity = _subject_check(Access.check_entity)
can_call_entity = _subject_check(Access.check_handler)
can_read_decision = _subject_check(Access.decision)
can_join_decision = _subject_check(Access.decision, must_exist=True)
can_change_decision = _subject_check(partial(Access.decision, change=True), must_exist=True)
can_read_escalation = _subject_check(Access.check_escalation)
can_change_escalation = _subject_check(partial(Access.check_escalation, change=True), must_exist=True)
can_read_question = _subject_check(Access.check_question)
can_answer_question = _subject_check(partial(Access.check_question, change=True), must_exist=True)
can_read_queue = _subject_check(Access.check_queue)
can_change_queue = _subject_check(partial(Access.check_queue, change=True))
