"""The part of the application that is about facts, markers, decisions, triggers and views."""

from functools import partial

from orchestrator.app.runtime import Runtime
from orchestrator.app.view import ViewHandle
from orchestrator.coordination.decisions import Decisions
from orchestrator.coordination.facts import Facts
from orchestrator.coordination.markers import Markers
from orchestrator.engine.coordination import triggers
from orchestrator.limits import check_name
from orchestrator.projections import facts, views
from orchestrator.projections.facts import TriggerStatus
from orchestrator.projections.views import ViewStatus
from orchestrator.saga.saga import Saga
from orchestrator.saga.view import View
from orchestrator.twins import awaitable


class Coordinating:
    _runtime: Runtime

    @property
    def facts(self) -> Facts:
        """Shared, versioned values."""
        return Facts(self._runtime.author)

    @property
    def markers(self) -> Markers:
        """Competing claims on keys."""
        return Markers(self._runtime.author)

    @property
    def decisions(self) -> Decisions:
        """Votes, consensus and auctions."""
        return Decisions(self._runtime.author)

    def triggers(self) -> list[TriggerStatus]:
        """The triggers that any application has recorded."""
        self._runtime.declare()
        return self._runtime.read(facts.trigger_statuses)

    def remove_trigger(self, saga: Saga | str) -> None:
        """End a saga's trigger. Taking a `Trigger` out of the code leaves it in force until then."""
        name = check_name(saga.name if isinstance(saga, Saga) else saga, "The saga's name")
        self._runtime.engine.commit(partial(triggers.remove, saga=name, actor=self._runtime.actor))

    def views(self) -> list[ViewStatus]:
        """This application's views, and all that have ever run on the database."""
        return self._runtime.database.read(partial(views.statuses, declared=self._runtime.host.views))

    def view(self, view: View | str) -> ViewHandle:
        """A handle on a view, or `NotFound`."""
        handle = ViewHandle(
            self._runtime, check_name(view.name if isinstance(view, View) else view, "A view's name")
        )
        handle.status()
        return handle

    atriggers = awaitable(triggers)
    aremove_trigger = awaitable(remove_trigger)
    aviews = awaitable(views)
    aview = awaitable(view)
