"""Decides what goes wrong, and when. Faults strike where most is at stake: around commits and effects."""

import random
from math import inf

_OF_PROCESS = ("crash", "pause", "clock forward", "clock back")
_OF_COMMIT = ("failed commit", "lost commit answer", "repeated transaction")
_OF_MESSAGE = ("lost", "doubled", "delayed")
FAULTS = (*_OF_PROCESS, *_OF_COMMIT, *_OF_MESSAGE, "stranger's lock", "starved thread")
# So that a simulation stays short, and most of its runs get somewhere.
_MOST_OF_PROCESS = 5


class Faults:
    def __init__(self, world):
        scenario = world.scenario
        self.are_on = True
        # (process or None for all, from, until, kind), by the steady clock.
        self.disturbances = []
        # When the last pause is over, and the last delayed message has arrived.
        self.quiet_from = 0.0
        self._world, self._scheduler = world, world.scheduler
        self._random = random.Random(f"faults {scenario['seed']}")
        self._rate, self._chosen = scenario["fault_rate"], scenario["faults"]
        self._of_process = [each for each in _OF_PROCESS if each in self._chosen]
        self._of_commit = [each for each in _OF_COMMIT if each in self._chosen]
        self._of_message = [each for each in _OF_MESSAGE if each in self._chosen]
        self._left = _MOST_OF_PROCESS
        self._held_until = {}

    def linger(self, where, seconds=0.001):
        """Let others run for about this long. It may be the last thing that this process does."""
        if not self._scheduler.is_atomic:
            self._scheduler.park(self.strike_or_delay(where, seconds))

    def strike_or_delay(self, where, seconds):
        """Gives how long to linger, if the process lives. An async step awaits that time itself."""
        # There are far fewer places in steps than around commits.
        rate = self._rate * (3 if where == "in a step" else 1)
        if self._left and (fault := self._draw(self._of_process, rate)):
            self._left -= 1
            self._strike(fault, where)
        return seconds * 2 * self._random.random()

    def round_trip(self):
        if self._random.random() < 0.4:
            self.linger("inside a transaction", 0.002)

    def delay_of_thread(self):
        """A step's thread may get its first turn long after the claim, while its worker goes on."""
        if not ("starved thread" in self._chosen and self._draw([True], self._rate * 4)):
            return 0
        seconds = self._random.choice((0.3, 1.5))
        self._world.reached["starved thread"] += 1
        self.disturb(self._scheduler.process, seconds, "starved thread")
        return seconds

    def of_commit(self):
        if fault := self._draw(self._of_commit, self._rate * 2):
            self._world.reached[fault] += 1
            self.disturb(self._scheduler.process, 0.2, fault)
        return fault

    def deliveries(self, what):
        """After how many seconds each copy of a message arrives."""
        fault = self._draw(self._of_message, 0.2 if what == "wake-up" else 0.4)
        if fault is None:
            return (0.001 + 0.1 * self._random.random() ** 2,)
        self._world.reached[f"{fault} {what}"] += 1
        late_s = self._random.choice((0.002, 0.3, 2.5)) * self._random.random()
        if what != "wake-up" and fault != "lost":
            self.quiet_from = max(self.quiet_from, self._scheduler.now + late_s + 0.01)
        return {"lost": (), "doubled": (0.001, late_s), "delayed": (late_s,)}[fault]

    def is_held_by_stranger(self, name):
        """As by a user's open transaction that has sent a signal."""
        now = self._scheduler.now
        if "stranger's lock" in self._chosen and self._draw([name], self._rate * 2):
            seconds = self._random.choice((0.003, 0.03, 0.3))
            self._held_until[name] = now + seconds
            self._world.reached["stranger's lock"] += 1
            self.disturb(None, seconds, "lock")
        return self._held_until.get(name, 0) > now

    def disturb(self, process, seconds, kind):
        now = self._scheduler.now
        self.disturbances.append((process and process.number, now, now + seconds, kind))
        if seconds < inf:
            self.quiet_from = max(self.quiet_from, now + seconds + 0.3)

    def _draw(self, choices, rate):
        if self.are_on and choices and self._random.random() < rate and not self._scheduler.is_atomic:
            return self._random.choice(choices)
        return None

    def _strike(self, fault, where):
        scheduler, process, choice = self._scheduler, self._scheduler.process, self._random.choice
        if fault.startswith("clock"):
            jump_s = choice((0.3, 1, 2, 70)) if fault == "clock forward" else -choice((0.05, 0.5, 2))
            scheduler.wall_us += int(jump_s * 1_000_000)
            self._world.reached[fault] += 1
            self.disturb(None, 0, "clock")
        elif process.kind != "control":
            self._world.reached[f"{fault} {where}"] += 1
            if fault == "crash":
                self.disturb(process, inf, fault)
                self._world.on_crash(process)
                scheduler.crash(process)
            else:
                seconds = choice((0.2, 1, 2.5))
                process.paused_until = scheduler.now + seconds
                self.disturb(process, seconds, fault)
                if self._world.disk.locks:
                    self.disturb(None, seconds, "lock")
