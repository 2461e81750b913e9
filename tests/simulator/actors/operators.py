"""What people do to a running system: answer escalations, pause queues, stop workers, and keep the record."""

from functools import partial

from orchestrator.durations import to_datetime

_ACTIONS = ("retry", "retry", "complete", "complete", "skip", "skip", "compensate", "abandon")
_PROJECTIONS = ("runs", "tasks", "labels", "registers", "decisions", "stakes", "published")


class Operators:
    def __init__(self, world, fleet, clients):
        self._world, self._fleet, self._clients = world, fleet, clients
        self._pick = world.random.choice
        self._is_following = False

    def has_escalations(self):
        return self._world.disk.query(
            "SELECT 1 FROM orchestrator_tasks WHERE phase = 'escalated' "
            "UNION SELECT 1 FROM orchestrator_decisions WHERE escalation IS NOT NULL"
        )

    def answer_all(self):
        """From one reading of the inbox, so that an answer can outdate the next."""
        with self._world.call("list escalations"):
            for escalation in self._clients.app.escalations() if self.has_escalations() else ():
                self._answer(escalation)

    def _answer(self, escalation):
        action, result, failed = self._pick(_ACTIONS), None, escalation.report["failed"]
        mark = f"answer {next(self._clients.marks)}"
        if action == "complete" and failed == "preparation":
            # One of the two kinds is refused, whichever the step needs.
            result = self._pick((True, False, [f"item by {mark}"], []))
        elif action == "complete" and failed != "compensation":
            result = "yes" if failed == "decision" else f"by hand in {mark}"
        expected = self._pick((None, escalation.version))
        known = {"mark": mark, "expected": expected, "action": action}
        if failed == "decision":
            call = self._world.call("resolve decision", **known)
        else:
            number = int(escalation.id.rpartition("@")[2])
            call = self._world.call("resolve", run=escalation.run_id, escalation=number, **known)
        with call:
            escalation.resolve(action, by="ana", reason=mark, result=result, expected_version=expected)

    def pause_queue(self):
        queue, world = self._pick(("default", "side")), self._world
        if queue not in {*world.scenario["queues"], *self._clients.app._runtime.registry.queues()}:
            queue = "default"
        with world.call("pause queue"):
            self._clients.app.pause(queue)
        world.scheduler.park(0.5 * world.random.random())
        self.resume_queue(queue)

    def resume_queue(self, queue):
        with self._world.call("resume queue"):
            self._clients.app.resume(queue)

    def stop_worker(self):
        if workers := self._fleet.living("worker"):
            self._world.reached["stop worker"] += 1
            self._pick(workers).worker.stop()

    def schedule(self):
        with self._world.call("schedule"):
            self._clients.app.schedule("tick", self._fleet.sagas["main", 1], cron="* * * * *")

    def compact(self):
        with self._world.call("compact"):
            self._clients.app.compact(0)

    def verify(self):
        with self._world.call("verify") as call:
            call.answer = [fault.detail for fault in self._clients.app.verify().faults]

    def rebuild(self):
        """Beside the workers it must find nothing to repair. From empty tables it must give the same rows."""
        world, app = self._world, self._clients.app
        if world.disk.locks or world.chance(0.5):
            with world.call("rebuild") as call:
                rebuilt = app.rebuild()
                call.answer = [*rebuilt.changes, *rebuilt.faults, *["a missing row"] * rebuilt.repaired]
            return
        with world.call("rebuild from nothing") as call:
            before, world.scheduler.is_atomic = self._rows(), True
            try:
                for table in (*_PROJECTIONS, "tallies"):
                    world.disk.query(f"DELETE FROM orchestrator_{table}")
                app.rebuild()
            finally:
                world.scheduler.is_atomic = False
            call.answer = sorted(map(repr, before ^ self._rows()))

    def inspect(self):
        """As a console does. All must work on any history, and a replay must agree with the projections."""
        world, app = self._world, self._clients.app
        with world.call("inspect") as call:
            app.queues(), app.workers(), app.replay(to_datetime(world.scheduler.now_us()))
            listed = app.runs()
            call.answer = [each.id for each in listed if app.get(each.id).replay(each.version) != each]
            for status in world.random.sample(listed, min(len(listed), 2)):
                run = app.get(status.id)
                (
                    run.explain(world.random.randint(1, status.version)),
                    run.explain(),
                    run.brief(),
                    run.mermaid(),
                )
                if not world.faults.are_on:
                    run.frames()

    def follow(self):
        """One follower, which goes on from where it was."""
        world, followed = self._world, self._world.followed
        if not self._is_following:
            self._is_following = True
            read = partial(self._clients.app.events, limit=40, archived=True)
            with world.call("follow"):
                while page := read(after=followed[-1] if followed else 0):
                    followed.extend(event.position for event in page)
            self._is_following = False

    def _rows(self):
        query = self._world.disk.query
        return {
            (table, row) for table in _PROJECTIONS for row in query(f"SELECT * FROM orchestrator_{table}")
        }
