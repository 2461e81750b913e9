"""A PostgreSQL primary behind one of two proxies. At a failover, a standby takes over behind the other."""

import signal
from contextlib import ExitStack, closing, contextmanager

from tests.chaos.rig import Rig
from tests.servers.hangs import Relay, frozen, processes_of, signal_all
from tests.servers.postgres import Postgres
from tests.servers.standby import Standby, set_synchronous, url_of


class Cluster(Rig):
    def __init__(self, folder):
        super().__init__()
        self._folder = folder

    def _open(self):
        self._running = self.enter_context(ExitStack())
        self.primary = self._running.enter_context(Postgres(self._folder))
        # The first is the primary's. The other leads to a port where nothing listens, until a failover.
        self.relays = [self.enter_context(closing(Relay(server))) for server in (self.primary, _Nobody)]
        self.url = url_of(*self.relays)

    @contextmanager
    def standby(self):
        """Gives a synchronous standby, which the block may make the primary with `failing_over`."""
        with ExitStack() as stack:
            standby = stack.enter_context(Standby(self.primary.port, self._folder))
            set_synchronous(self.primary, "standby")
            yield standby
            if self.primary is standby:
                self._running.close()
                self._running.push(stack.pop_all())
            else:
                set_synchronous(self.primary, "")

    @contextmanager
    def failing_over(self, standby):
        """The old primary hangs for the length of the block, and then ends without serving anyone again."""
        with frozen(processes_of(self.primary)) as pids:
            try:
                self.relays[1].server = self.primary = standby
                standby.promote()
                yield
            finally:
                signal_all(pids, signal.SIGQUIT)
        self.relays[0].server = _Nobody
        self.relays.reverse()


class _Nobody:
    port = 0
