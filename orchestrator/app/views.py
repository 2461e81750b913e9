"""This module defines `ViewHandle`, with which users inspect, wait for, rebuild and remove a view.

A view is a set of the user's own tables that handler functions keep up to date from the event log.
"""

from functools import partial

from orchestrator.app.runtime import Runtime
from orchestrator.async_wrappers import Waiting, await_on, awaitable, block_on, polling
from orchestrator.durations import Duration, timeout_or_none
from orchestrator.engine.view_updates import ViewFollower
from orchestrator.errors import NotFound, Refused
from orchestrator.limits import MAX_POSITION, check_int
from orchestrator.queries import view_status
from orchestrator.queries.view_status import ViewStatus
from orchestrator.store import log, view_cursors
from orchestrator.store.connection import Connection
from orchestrator.store.database import retry_while_locked
from orchestrator.worker.settings import default_name
from orchestrator.worker.view_threads import catch_up


class ViewHandle:
    """A `ViewHandle` lets you manage one view: your own tables, kept up to date from the event log.

    `Orchestrator.view` returns it. Only `catch_up` needs the view's handler functions.
    """

    def __init__(self, runtime: Runtime, name: str) -> None:
        self.name = name
        self._runtime = runtime

    def __repr__(self) -> str:
        return f"ViewHandle({self.name!r})"

    def status(self) -> ViewStatus:
        """Returns how far the view (your own projection) has processed the event log."""
        return self._runtime.database.read(
            partial(view_status.status, name=self.name, declared=self._runtime.config.views)
        )

    def wait(self, position: int | None = None, timeout: Duration | None = None) -> ViewStatus:
        """Blocks until the view (your own projection) has processed the event log up to `position`.

        The default position is the log's last event. This method processes no events itself. It raises
        `TimeoutError` after `timeout`, and raises `Refused` as soon as an error has stopped the view before
        that position.
        """
        return block_on(self._wait(position, timeout))

    async def await_position(
        self, position: int | None = None, timeout: Duration | None = None
    ) -> ViewStatus:
        """Waits until the view (your own projection) has processed the event log up to `position`.

        This is the async form of `wait`.
        """
        return await await_on(self._wait(position, timeout))

    def catch_up(self) -> ViewStatus:
        """Applies new events to the view's tables in this thread, and returns the view's status.

        The call returns early if a handler's error stops the view, or if a worker is already updating it.
        """
        runtime = self._runtime
        if (view := runtime.config.views.get(self.name)) is None:
            raise NotFound(f"This application has no code for view {self.name!r}. Add it to views=.")
        follower = ViewFollower(runtime.config.storage, view, default_name(), 0, runtime.config.redactor)
        catch_up(runtime.database, follower, lambda progress: progress == "moved")
        return self.status()

    def rebuild(self) -> None:
        """Marks the view (your own projection) for a rebuild.

        The next process that updates the view calls its reset function to empty its tables, and then reads
        the event log again from the start.
        """

        def rewind(connection: Connection) -> None:
            cursor, view = view_cursors.lock(connection, self.name), self._runtime.config.views.get(self.name)
            if cursor is None:
                return
            if not (cursor.can_reset if view is None else view._reset):
                raise Refused(
                    f"View {self.name!r} has no reset, so a rebuild would count every event twice. "
                    "Declare one with @view.reset."
                )
            view_cursors.save(connection, cursor._replace(position=0, fresh=True, error=None))

        retry_while_locked(partial(self._runtime.database.write, rewind))

    def remove(self, *, force: bool = False) -> None:
        """Forgets the log position of a view (your own projection) that no application declares any more.

        The view's tables are left alone. A view without a reset function to empty those tables needs `force`,
        because it would count every event twice if it ever ran again.
        """

        def forget(connection: Connection) -> None:
            cursor = view_cursors.lock(connection, self.name)
            if cursor and (owner := cursor.holder(connection.now_us())):
                raise Refused(f"Worker {owner!r} still runs view {self.name!r}, and would begin it again.")
            if cursor and not (cursor.can_reset or force):
                raise Refused(
                    f"View {self.name!r} has no reset, so it would count every event twice if it ran again. "
                    "If no application has it any more, use force."
                )
            view_cursors.remove(connection, self.name)

        retry_while_locked(partial(self._runtime.database.write, forget))

    astatus = awaitable(status)
    acatch_up = awaitable(catch_up)
    arebuild = awaitable(rebuild)
    aremove = awaitable(remove)

    def _wait(self, position: int | None, timeout: Duration | None) -> Waiting[ViewStatus]:
        timeout_s = timeout_or_none(timeout)
        wanted = None if position is None else check_int(position, "position", 0, MAX_POSITION)

        def status_if_reached() -> ViewStatus | None:
            nonlocal wanted
            if wanted is None:
                wanted = self._runtime.database.read(log.last_position)
            status = self.status()
            if status.position < wanted and status.error:
                raise Refused(f"View {self.name!r} has stopped at position {status.position}. {status.error}")
            return status if status.position >= wanted else None

        def timeout_message() -> str:
            status = self.status()
            idle = "" if status.owner else " No worker is running it."
            return f"View {self.name!r} is at position {status.position}, and not yet at {wanted}.{idle}"

        return (yield from polling(status_if_reached, timeout_s, timeout_message))
