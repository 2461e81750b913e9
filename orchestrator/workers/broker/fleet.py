"""An application's tie to its broker."""

from collections.abc import Callable

from orchestrator.engine.engine import Engine
from orchestrator.store.database import Finding
from orchestrator.workers.broker import connecting, hosting, messages
from orchestrator.workers.broker.publisher import Publisher
from orchestrator.workers.host import Host


class Fleet:
    # Made by `follow`, which must come before any use.
    publisher: Publisher

    def __init__(self, given: object, host: Callable[[], Host], queues: set[str]) -> None:
        self.broker = connecting.broker_from(given)
        # At once, since a user who has a broker of their own gives `dramatiq` that, and never asks us for it.
        hosting.install(self.broker, lambda: (host(), self.publisher), queues)

    def follow(self, engine: Engine) -> None:
        """Publish what this engine's commits leave ready. A forked child calls again, with its new engine."""
        self.publisher = Publisher(self.broker)
        engine.attach(self.publisher)

    def examine(self) -> Finding:
        try:
            connecting.is_empty(self.broker, self.broker.get_actor(messages.ACTOR).queue_name)
        except Exception as error:
            return Finding("broker", "fault", connecting.explain(error))
        finally:
            connecting.hang_up(self.broker)
        return Finding("broker", "ok", f"{type(self.broker).__name__} answers.")
