"""This module defines `View`, with which users keep their own tables up to date from the event log."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TypeVar

from orchestrator.errors import DefinitionError
from orchestrator.events.envelope import Event
from orchestrator.limits import check_list_of, check_name, check_names
from orchestrator.saga import user_functions

if TYPE_CHECKING:
    from sqlmodel import Session

Handler = Callable[[Event, "Session"], object]
Reset = Callable[["Session"], object]
H = TypeVar("H", bound=Handler)
R = TypeVar("R", bound=Reset)

EVERY_TYPE = "*"


class View:
    """A `View` is a set of handlers that receive the log's events in order, and write to your own tables.

    A handler's writes commit together with the view's position in the log. So each event changes the rows
    exactly once, though a handler may be called with the same event again after a rollback.
    """

    def __init__(self, name: str) -> None:
        self.name = check_name(name, "A view's name", DefinitionError)
        self._handlers: list[tuple[set[str], Handler]] = []
        self._reset: Reset | None = None

    def __repr__(self) -> str:
        return f"View({self.name!r})"

    def on(self, *types: str) -> Callable[[H], H]:
        """Declares `fn(event, session)` as the handler for events of these types.

        A type may be one of the engine's, or one that your steps emit. `"*"` stands for every type.
        """
        if not types or callable(types[0]):
            raise DefinitionError(f'In view {self.name!r}, `on` takes event types: @view.on("RunEnded").')
        names = set(check_names(types, f"An event's type in view {self.name!r}", DefinitionError))
        for name in names - {EVERY_TYPE}:
            if EVERY_TYPE in name:
                raise DefinitionError(
                    f'In view {self.name!r}, {name!r} is no type. Name each, or give "*" alone.'
                )

        def declare(handler: H) -> H:
            self._check(handler, ("event", "session"), "A handler")
            self._handlers.append((names, handler))
            return handler

        return declare

    def reset(self, reset: R) -> R:
        """Declares `fn(session)` as the function that creates or empties the tables which this view fills.

        It is called when the view is first used, and before the view is rebuilt from the event log.
        """
        self._check(reset, ("session",), "The reset")
        if self._reset is not None:
            raise DefinitionError(f"View {self.name!r} has a reset already.")
        self._reset = reset
        return reset

    def _check(self, function: Callable[..., object], parameters: tuple[str, ...], part: str) -> None:
        what = f"{part} of view {self.name!r}"
        user_functions.annotations(function, parameters, what)
        user_functions.refuse_generator(function, what)
        if user_functions.is_async(function):
            raise DefinitionError(f"{what} must be a plain function, since its session is not async.")


def views_by_name(views: Iterable[View]) -> dict[str, View]:
    """Checks an application's `views=` (handlers that fill tables from the log), and returns them by name."""
    found: dict[str, View] = {}
    for view in check_list_of(views, View, "views"):
        if found.setdefault(view.name, view) is not view:
            raise DefinitionError(f"Two views are named {view.name!r}. Give one another name.")
    return found
