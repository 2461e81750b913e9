"""The clients that read runs' output streams and their sums of spending."""

from contextlib import suppress
from itertools import islice

from orchestrator.errors import WaitTimeout
from tests.simulator.features import STREAMS

# At the end, reading resumes from at most this many of each stream's cursors.
_MOST_RESUMED = 8


class Readers:
    def __init__(self, world, clients):
        self._world, self._clients = world, clients
        # By run and stream: each cursor that any reader has had, with the chunks that it then held.
        self._places = {}

    def follow(self):
        """In any process, from any cursor that was given out, and for a while."""
        pick = self._world.random.choice
        if run := self._clients.some_run():
            name = pick(STREAMS)
            places = self._places.get((run, name)) or [(None, [])]
            place = pick((places[-1], pick(places)))
            most, timeout = pick((1, 3, None)), pick((0, 0.1, 0.4))
            self._clients.send("read", lambda: self._read("follow stream", run, name, place, most, timeout))

    def read_all(self):
        """Once all is at rest."""
        world = self._world
        for run in self._clients.streams("run:"):
            for name in dict.fromkeys(STREAMS) if world.has("stream") else ():
                self._read("read stream", run, name, (None, []))
                places = self._places.get((run, name), [])
                for place in world.random.sample(places, min(len(places), _MOST_RESUMED)):
                    self._read("read stream", run, name, place)
            if world.has("spend"):
                with world.call("read sums", run=run) as call:
                    call.answer = dict(self._clients.app.get(run).status().spent)

    def _read(self, kind, run, name, place, most=None, timeout=0):
        cursor, held = place
        with self._world.call(kind, run=run, name=name, after=cursor, has_ended=False) as call:
            call.answer, call.drops = held, []
            with suppress(WaitTimeout):
                chunks = self._clients.app.get(run).stream(name, after=cursor, timeout=timeout)
                for chunk in islice(chunks, most):
                    if chunk.retracted:
                        call.drops.append((chunk.retracted, len(held)))
                    held = held[: len(held) - chunk.retracted] + [chunk.value] * (chunk.value is not None)
                    call.answer = held
                    self._places.setdefault((run, name), []).append((chunk.cursor, held))
                call.has_ended = most is None
