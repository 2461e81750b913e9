"""What must hold once the faults have stopped. Each check gives its breaches, in words."""

from collections import Counter
from itertools import zip_longest

from sagas.logistics import Order
from tests.chaos import orders, service_checks
from tests.chaos.express import account, add_up, express
from tests.chaos.receipts import Receipts, acknowledged, summary

_ENDS = ("completed", "compensated", "cancelled")


def all_events(app):
    position = 0
    while page := app.events(after=position):
        yield from page
        position = page[-1].position


def all_runs(app):
    after = None
    while page := app.runs(after=after, limit=1_000):
        yield from page
        after = page[-1].id


class Audit:
    def __init__(self, app, folder, seed, count):
        self.runs = {status.id: status for status in all_runs(app)}
        self.events = list(all_events(app))
        self.started, self.cancelled = acknowledged(folder, "started"), acknowledged(folder, "cancelled")
        self._folder, self._seed, self._count = folder, seed, count
        self.entity_calls = [each for each in self.runs.values() if each.saga == add_up.name]
        customers = sorted({each.input["customer"] for each in self.entity_calls})
        self._totals = {each: app.entity(account, each).state() for each in customers}

    def breaches(self):
        return {
            "acknowledged starts are in the log": list(self._lost_starts()),
            "acknowledged cancels are in the log": list(self._lost_cancels()),
            "the follower read the same log": list(self._misread_events()),
            "every run ended": list(self._open_runs()),
            "each result is recorded once": list(self._miscounted_results()),
            "the books balance": list(
                service_checks.imbalances(self._folder / "services", self.runs.values())
            ),
            "the entities add up": list(self._wrong_totals()),
        }

    def _wrong_totals(self):
        calls = Counter(each.input["order_id"] for each in self.entity_calls)
        for run in self.runs.values():
            # An order that is cancelled may have made its call already.
            if (
                run.saga == express.name
                and not (run.status == "completed") <= calls[run.input["order_id"]] <= 1
            ):
                yield f"{run.id} has called its account {calls[run.input['order_id']]} times"
        accepted = [self.runs[event.data["run"]] for event in self.events if event.type == "EntityCalled"]
        for customer, totals in self._totals.items():
            counted = [
                run.input
                for run in accepted
                if (run.status, run.input["customer"]) == ("completed", customer)
            ]
            wanted = [each["order_id"] for each in counted], sum(each["pallets"] for each in counted)
            if (totals.orders, totals.pallets) != wanted:
                yield f"the account of {customer} has {totals}, and its completed calls add up to {wanted}"

    def _lost_starts(self):
        starts = {event.stream: event.data["input"] for event in self.events if event.type == "RunStarted"}
        for number in range(self._count):
            given = starts.pop(f"run:{orders.run_id(number)}", None)
            if number not in self.started:
                yield f"order {number} was never acknowledged"
            elif given is None or orders.run_id(number) not in self.runs:
                yield f"order {number} was acknowledged, and is missing"
            elif Order(**given) != orders.order(self._seed, number):
                yield f"order {number} has another input: {given}"
        for stream in sorted(starts.keys() - {f"run:{each.id}" for each in self.entity_calls}):
            yield f"{stream} was started by nobody"

    def _lost_cancels(self):
        # A cancel is also accepted by a run that is being undone already, which then ends as compensated.
        undone = {event.stream for event in self.events if event.type == "UndoStarted"}
        for number in sorted(self.cancelled):
            run = self.runs.get(orders.run_id(number))
            if run is None or run.status == "completed" or f"run:{run.id}" not in undone:
                yield f"order {number} was cancelled, and not undone"

    def _misread_events(self):
        for read, stored in zip_longest(Receipts(self._folder, "follower").read(), map(summary, self.events)):
            if read != stored:
                yield f"it read {read} where the log has {stored}"
                return

    def _open_runs(self):
        return (f"{run.id} is {run.status}" for run in self.runs.values() if run.status not in _ENDS)

    def _miscounted_results(self):
        results = [(event.stream, event.data) for event in self.events if event.type == "TaskCompleted"]
        by_task = Counter((stream, data["task"]) for stream, data in results)
        by_step = Counter((stream, data["step"]) for stream, data in results if not data["compensation"])
        for (stream, what), count in (by_task + by_step).items():
            if count > 1:
                yield f"{stream} has {count} results for {what!r}"
        for run in self.runs.values():
            if run.status == "completed":
                yield from (
                    f"{run.id} has no result for {step!r}"
                    for step, status in run.steps.items()
                    if status.error is None and not by_step[f"run:{run.id}", step]
                )
