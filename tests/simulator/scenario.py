"""Makes a scenario from a seed, as plain data. The simulation is built from it, and the checker reads it.

Each seed turns on its own few features and faults. All at once would mostly cut each other short.
"""

import random
from itertools import count

from tests.simulator.environment.faults import FAULTS
from tests.simulator.features import (
    ACTS,
    AGENT_WORK,
    FAILURES,
    OF_CLIENTS,
    OF_STEPS,
    OF_SYSTEM,
    STREAMS,
    THEMES,
    WEIGHTS,
)

_SERVER_ONLY = ("repeated transaction", "stranger's lock")
_OF_ASIDES = ("checkpoint", "transaction", "sleep", "signal", "children", "read", "start", *AGENT_WORK)


class Generator:
    """Its sagas are graphs whose steps call no steps."""

    features_on_offer, themes = (*OF_STEPS, *ACTS, *OF_SYSTEM, *OF_CLIENTS), THEMES

    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(f"scenario {seed}")
        self.pick, self.serials = self.random.choice, count(1)
        share = self.pick((0.12, 0.25, 0.4))
        self.theme = self.pick(self.themes) if self.chance(0.5) else ()
        if self.theme:
            share /= 3
        self.features = [
            each
            for each in self.features_on_offer
            if self.chance(0.75 if each in self.theme else share * WEIGHTS.get(each, 1))
        ]

    def chance(self, share):
        return self.random.random() < share

    def has(self, feature, share=1):
        """Whether the seed has it, and then whether this one step or saga does. A theme's are commoner."""
        return feature in self.features and self.chance(share + 0.2 * (feature in self.theme))

    def sagas(self):
        pick = self.pick
        sagas = [self.saga("main", 1, pick((1, 1, 2, 2, 2, 3, 3, 4, 5)), "child")]
        if self.has("two versions"):
            sagas.append(self.saga("main", 2, pick((1, 2)), "child"))
        if self.has("children"):
            leaf = "leaf" if self.chance(0.35) else None
            sagas.append(self.saga("child", 1, pick((1, 1, 2)), leaf))
            sagas += [self.saga(leaf, 1, 1, None)] if leaf else []
        if self.has("trigger"):
            sagas.append(self.saga("echo", 1, 1, None))
            loop = [{"act": "update", "name": "fact", "key": "alarm"}] if self.chance(0.5) else []
            sagas[-1]["steps"][0].update(acts=loop, each=False, remote=False)
        if self.has("start"):
            sagas.append(_errand())
        sagas += [
            _lone("chore", pick((1, 2)), pick(("compensate", "escalate"))),
            _lone("award", 1, "compensate"),
        ]
        return sagas

    def scenario(self):
        pick, server = self.pick, self.chance(0.35)
        sagas = self.sagas()
        return {
            "seed": self.seed,
            "features": self.features,
            "server": server,
            "faults": [each for each in FAULTS if self.chance(0.45) and (server or each not in _SERVER_ONLY)],
            "fault_rate": pick((0.005, 0.02, 0.05)),
            "storm": pick((0.7, 1.2, 2)),
            "poll": pick((0.05, 0.2, 0.2, 0.2)),
            "runs": pick((1, 1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 3)),
            "workers": [self.worker(number) for number in range(pick((1, 1, 2, 2, 2, 2, 2, 3, 3, 5)))],
            "queues": self.queues(),
            "sagas": sagas,
            # The steps that functions call, by name.
            "called": {},
            "answers_all": self.chance(0.75),
        }

    def worker(self, number):
        """The first has all the code and tags, so that every run can end."""
        return {
            "name": f"worker{number}",
            "concurrency": self.pick((1, 2, 4)),
            "lease": self.pick((1, 1.5, 2)),
            "tags": ["gpu"] if not number or self.chance(0.5) else [],
            "queues": ["default"] if number and self.chance(0.15) else None,
            "lacks": [["main", self.pick((1, 2))]] if number and self.has("two versions", 0.7) else [],
        }

    def queues(self):
        pick, found = self.pick, {}
        for name in ("default", "side"):
            settings = {}
            if self.has("queue limits", 0.7):
                settings |= pick(({"concurrency": 1}, {"concurrency": 2}, {"per_key": 1}, {"rate": 8}))
            if self.has("round robin", 0.7):
                settings |= {
                    "policy": "round_robin",
                    "steal": self.chance(0.8),
                    "steal_after": pick((0, 0.1)),
                }
            if settings:
                found[name] = settings
        return found

    def saga(self, name, version, size, child):
        steps = []
        for number in range(size):
            earlier = [step["name"] for step in steps]
            after = earlier[-1:] if self.chance(0.3) else [each for each in earlier if self.chance(0.5)]
            steps.append(self.step(f"{name[0]}{number}", after, child))
        return {
            "name": name,
            "version": version,
            "steps": steps,
            "timeout": self.pick((0.3, 0.8, 2)) if self.has("run timeout", 0.7) else None,
            "grace": self.pick((0.02, 0.3, 1)),
            "hooks": {hook: self.aside(child) for hook in self.hooks("on_end", "on_escalation")},
            "budget": self.budget(),
        }

    def hooks(self, *names):
        return [each for each in names + ("on_question",) * self.has("ask") if self.has("hooks", 0.6)]

    def budget(self):
        return {"tokens": self.pick((10, 25, 60))} if self.has("spend", 0.5) else None

    def agent_work(self, kind):
        """The settings with which code writes chunks, spends or asks."""
        pick = self.pick
        if kind == "stream":
            how = {"varies": pick((None, None, "text", "length")), "pause": pick((0, 0.02, 0.05))}
            return how | {"stream": pick(STREAMS), "count": pick((1, 2, 3))}
        if kind == "ask":
            return {
                "approvers": pick((None, ["ana"], ["ana", "bo"])),
                "timeout": pick((None, None, 0.1, 0.7)),
            }
        # No two places spend the same amount, so the amount says where some spending comes from.
        amount = pick((2, 5, 10)) + next(self.serials) / 1000
        return {"amount": amount, "upfront": self.chance(0.5), "times": pick((1, 1, 2))}

    def inside(self, name):
        """What the function of a checkpoint does."""
        kinds = [each for each in AGENT_WORK if self.has(each, 0.3 if each == "ask" else 0.6)]
        self.random.shuffle(kinds)
        kinds += ["usage"] * self.has("spend", 0.4)
        return [{"kind": each, "name": f"{each} in {name}"} | self.agent_work(each) for each in kinds]

    def step(self, name, after, child):
        pick, has = self.pick, self.has
        policies = [each for each in ("skip", "escalate", "fallback") if has(each, 0.5)]
        step = self.action(FAILURES, ACTS, child) | {
            "name": name,
            "after": after,
            "priority": pick((0, 0, 1)),
            "on_failure": pick(policies or ["compensate"]),
            "breaker": pick(("fail", "wait")) if has("breaker", 0.7) else None,
            "trips_after": pick((1, 1, 2)),
            # A late result is disputed only if it differs.
            "same_result": self.chance(0.2),
            "undo": None,
        }
        # The act that differs comes first, where no forgotten error can excuse it.
        step["acts"].sort(key=lambda act: act["act"] != "differ")
        step["asks_attempt"] = all(act["act"] != "differ" for act in step["acts"]) and self.chance(0.3)
        step |= {each: has(each, 0.4) for each in ("pivot", "when", "each", "key", "affinity", "remote")}
        if self.chance(0.85):
            step["undo"] = self.aside(child) | {"unfinished": step["remote"] or self.chance(0.8)}
            if step["remote"]:
                step["undo"] |= {
                    "queue": step["queue"],
                    "tags": step["tags"],
                    "attempts": 10,
                    "timeout": None,
                }
        return step

    def aside(self, child):
        """A compensation or a hook."""
        failures = FAILURES if self.has("failing undo") else ("error", "slow")
        acts = _OF_ASIDES if self.has("busy undo") else ()
        action = self.action(failures, acts, child, "own ")
        if self.has("failing undo", 0.5):
            action["failures"]["permanent"] = 0.5
        return action

    def action(self, failures, acts, child, prefix=""):
        pick, has = self.pick, self.has
        chosen = [each for each in acts if has(each, 0.4) and (child or each != "children")]
        self.random.shuffle(chosen)
        return {
            "queue": pick(("default", "default", "side")),
            "attempts": pick((1, 2, 2, 3)),
            "delay": pick((0, 0.05, 0.3)),
            "timeout": pick((0.15, 0.6)) if has("step timeout", 0.6) else None,
            "tags": ["gpu"] if has("tags", 0.5) else [],
            "takes": pick((0.005, 0.05, 0.2)),
            "failures": {each: pick((0.15, 0.3, 0.6)) for each in failures if has(each, 0.5)},
            "acts": [self.act(kind, f"{prefix}{kind}", child) for kind in chosen[:4]],
        }

    def act(self, kind, name, child):
        pick = self.pick
        act = {"act": kind, "name": name, "timeout": pick((None, None, 0.1, 0.7)), "caught": self.chance(0.5)}
        if kind == "checkpoint":
            act |= {"flaky": self.chance(0.4), "takes": pick((0.01, 0.01, 0.3)), "inside": self.inside(name)}
        elif kind in AGENT_WORK:
            act |= self.agent_work(kind)
        elif kind == "read":
            act["of"] = pick(("fact", "marker", "time"))
        elif kind == "differ":
            act["by"] = pick(("name", "value", "omission"))
        elif kind == "marker":
            act["detach"] = self.chance(0.2)
        elif kind == "send":
            act["signal"] = pick(("go", "note"))
        elif kind == "sleep":
            act["seconds"] = pick((0, 0.1, 0.6))
        elif kind == "signal":
            act |= {"signal": pick(("go", "go", "halt")), "typed": self.chance(0.3)}
        elif kind == "children":
            how = pick(("call", "gather", "gather", "first", "first", "leave", "two waves"))
            act |= {"saga": child, "how": how, "chained": self.chance(0.4)}
            act["detached"] = pick(("", "", "", "", "a", "b"))
        elif kind == "fact":
            act |= {
                "act": pick(("update", "put", "wait for fact", "expect")),
                "key": "count",
                "after": pick((0, 1, 2)),
            }
        elif kind == "decision":
            act |= {"kind": pick(("vote", "consensus", "auction", "auction"))}
            act |= {
                "default": pick(("no", "escalate")),
                "detach": act["kind"] == "auction" and self.chance(0.2),
            }
        return act


def _errand():
    """What steps start. It is as small as a saga can be."""
    saga = _lone("errand", 2, "compensate") | {"version": 1, "grace": 0.3}
    saga["steps"][0] |= {"remote": False, "acts": [], "priority": 0, "asks_attempt": True, "trips_after": 1}
    return saga


def _lone(name, attempts, on_failure):
    """What `enqueue`, or an auction, makes of a lone task."""
    step = dict.fromkeys(("pivot", "when", "each", "key", "affinity", "same_result"), False) | {
        "name": name,
        "after": [],
        "remote": True,
        "on_failure": on_failure,
        "undo": None,
        "breaker": None,
        "queue": "default",
        "attempts": attempts,
        "delay": 0.05,
        "timeout": None,
        "tags": [],
        "takes": 0.05,
        "failures": {"error": 0.2, "permanent": 0.1, "slow": 0.1},
    }
    return {
        "name": name,
        "version": None,
        "steps": [step],
        "timeout": None,
        "grace": None,
        "hooks": {},
        "budget": None,
    }
