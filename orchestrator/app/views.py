"""A handle on one of the users' views."""

from functools import partial

from orchestrator.aio import Waiting, await_on, awaitable, block_on, polling
from orchestrator.app.runtime import Runtime
from orchestrator.durations import Duration, timeout_or_none
from orchestrator.engine.views import ViewFollower
from orchestrator.errors import NotFound, Refused
from orchestrator.limits import MAX_POSITION, check_int
from orchestrator.queries import views
from orchestrator.queries.views import ViewStatus
from orchestrator.store import log, view_cursors
from orchestrator.store.connection import Connection
from orchestrator.store.database import retry_while_locked
from orchestrator.worker.settings import default_name
from orchestrator.worker.views import catch_up


class ViewHandle:
    """A handle on a view, from `Orchestrator.view`. Only `catch_up` needs the view's code."""

    def __init__(self, runtime: Runtime, name: str) -> None:
        self.name = name
        self._runtime = runtime

    def __repr__(self) -> str:
        return f"ViewHandle({self.name!r})"

    def status(self) -> ViewStatus:
        """How far it has come."""
        return self._runtime.database.read(
            partial(views.one, name=self.name, declared=self._runtime.host.views)
        )

    def wait(self, position: int | None = None, timeout: Duration | None = None) -> ViewStatus:
        """Until its rows show the event at this position: by default, the log's last. This does no work.

        It raises `TimeoutError`, or `Refused` as soon as the view has stopped short of that.
        """
        return block_on(self._wait(position, timeout))

    async def await_position(
        self, position: int | None = None, timeout: Duration | None = None
    ) -> ViewStatus:
        """The awaitable twin of `wait`."""
        return await await_on(self._wait(position, timeout))

    def catch_up(self) -> ViewStatus:
        """Do its work here and now, unless it stops, or a worker has its lease."""
        runtime = self._runtime
        if (view := runtime.host.views.get(self.name)) is None:
            raise NotFound(f"This application has no code for view {self.name!r}. Add it to views=.")
        follower = ViewFollower(runtime.host.storage, view, default_name(), 0, runtime.host.redactor)
        catch_up(runtime.database, follower, lambda progress: progress == "moved")
        return self.status()

    def rebuild(self) -> None:
        """Whoever runs it next calls its reset, and reads the log again from the start."""

        def rewind(connection: Connection) -> None:
            found, view = view_cursors.hold(connection, self.name), self._runtime.host.views.get(self.name)
            if found is None:
                return
            if not (found.can_reset if view is None else view._reset):
                raise Refused(
                    f"View {self.name!r} has no reset, so a rebuild would count every event twice. "
                    "Declare one with @view.reset."
                )
            view_cursors.save(connection, found._replace(position=0, fresh=True, error=None))

        retry_while_locked(partial(self._runtime.database.write, rewind))

    def remove(self, *, force: bool = False) -> None:
        """Forget the checkpoint of a view that no application has any more. Its tables are left alone.

        One without a reset needs `force`, since it would count every event twice if it ever ran again.
        """

        def forget(connection: Connection) -> None:
            found = view_cursors.hold(connection, self.name)
            if found and (owner := found.holder(connection.now_us())):
                raise Refused(f"Worker {owner!r} still runs view {self.name!r}, and would begin it again.")
            if found and not (found.can_reset or force):
                raise Refused(
                    f"View {self.name!r} has no reset, so it would count every event twice if it ran again. "
                    "If no application has it any more, use force."
                )
            view_cursors.forget(connection, self.name)

        retry_while_locked(partial(self._runtime.database.write, forget))

    astatus = awaitable(status)
    acatch_up = awaitable(catch_up)
    arebuild = awaitable(rebuild)
    aremove = awaitable(remove)

    def _wait(self, position: int | None, timeout: Duration | None) -> Waiting[ViewStatus]:
        timeout_s = timeout_or_none(timeout)
        wanted = None if position is None else check_int(position, "position", 0, MAX_POSITION)

        def look() -> ViewStatus | None:
            nonlocal wanted
            if wanted is None:
                wanted = self._runtime.database.read(log.last_position)
            status = self.status()
            if status.position < wanted and status.error:
                raise Refused(f"View {self.name!r} has stopped at position {status.position}. {status.error}")
            return status if status.position >= wanted else None

        def missed() -> str:
            status = self.status()
            idle = "" if status.owner else " No worker is running it."
            return f"View {self.name!r} is at position {status.position}, and not yet at {wanted}.{idle}"

        return (yield from polling(look, timeout_s, missed))
