"""The people who answer questions. Some answer late, twice, wrongly, or without being an approver."""

from functools import partial

_PEOPLE = ("ana", "ana", "bo", "eve")


class Approvers:
    def __init__(self, world, clients):
        self._world, self._clients = world, clients
        self._pick = world.random.choice
        # The ids of all the questions that have been listed, of which some have closed since.
        self._known = []

    def answer_some(self):
        listed = self.list_open()
        self._known += listed
        for id in listed if listed and self._world.chance(0.8) else self._known[-2:]:
            for _ in range(self._pick((0, 1, 1, 2))):
                is_fit = self._world.chance(0.9)
                self._clients.send("answer", partial(self.answer, id, self._pick(_PEOPLE), is_fit=is_fit))

    def list_open(self):
        with self._world.call("list questions") as call:
            call.answer = [each.id for each in self._clients.app.questions()]
        return call.answer or []

    def answer(self, id, by, *, is_fit=True):
        """Every question asks for a string."""
        mark = next(self._clients.marks)
        value = f"answer {mark}" if is_fit else [mark]
        with self._world.call("answer", id=id, by=by, value=value):
            self._clients.app.question(id).answer(value, by=by)
