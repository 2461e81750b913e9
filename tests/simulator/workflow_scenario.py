"""Makes a scenario of workflows and entities from a seed. A function's body is a list of operations.

Each operation has a name of its own, by which the function's notes and the log's events refer to it.
"""

from tests.simulator.features import AGENT_WORK, FAILURES, OF_FUNCTIONS, OPERATIONS, THEMES_OF_FUNCTIONS
from tests.simulator.scenario import Generator

KEYS = ("a", "b")
HANDLERS = 3
# A body may hold a scope or branches, and so may theirs, down to this depth.
_DEEPEST = 2
_OF_STEPS = (
    "start",
    "scope",
    "sleep",
    "signal",
    "read",
    "children",
    "commit",
    "branches",
    "entity",
    "checkpoint",
    *AGENT_WORK,
)


class WorkflowGenerator(Generator):
    features_on_offer, themes = OF_FUNCTIONS, THEMES_OF_FUNCTIONS

    def __init__(self, seed):
        super().__init__(seed)
        self.called = {}

    def sagas(self):
        pick = self.pick
        for number in range(pick((2, 3, 4))):
            self.called[f"s{number}"] = self.called_step(f"s{number}")
        reach = {"child": self.has("children") and "child", "handlers": range(HANDLERS)}
        found = [self.graph(reach) if self.has("graph", 0.8) else self.workflow("main", (2, 3, 4, 5), reach)]
        if found[0]["kind"] == "workflow" and self.has("continue"):
            found[0]["turns"] = pick((2, 2, 3))
        if self.has("children"):
            found.append(self.workflow("child", (1, 2), {"handlers": [HANDLERS - 1]}))
        for number in range(HANDLERS if self.has("entity") else 0):
            # A handler calls only later ones, so that every chain of calls ends.
            own = {"handlers": range(number + 1, HANDLERS), "child": not number and reach["child"]}
            found.append(self.workflow(f"till.h{number}", (0, 1, 2), own) | {"kind": "handler", "hooks": {}})
        if self.has("debounce"):
            found.append(self.workflow("burst", (0, 1), {}))
        return found

    def scenario(self):
        return super().scenario() | {"called": self.called}

    def workflow(self, name, sizes, reach):
        is_async = self.has("async", 0.7)
        body = self.body(self.pick(sizes), OPERATIONS, reach | {"is_async": is_async})
        if any(each["op"] in ("differ", "branches") for each in body):
            # The function is replayed after so long a sleep, and then acts on what the replay has given it.
            body += [self.operation("sleep", (), reach) | {"seconds": 0.7}, self.operation("call", (), reach)]
        if self.has("raise", 0.5):
            # A commit shows only in an undo.
            if self.has("commit", 0.6):
                body.insert(self.random.randint(0, len(body)), self.operation("commit", (), reach))
            body.append(self.operation("raise", (), reach))
        function = self.function(name, body, is_async) | {"queue": "default", "attempts": None}
        return self.described(name, "workflow", [function])

    def graph(self, reach):
        steps = []
        for number in range(self.pick((1, 2, 2, 3))):
            after = [each["name"] for each in steps if self.chance(0.6)]
            steps.append(self.called_step(f"m{number}", reach, has_body=self.chance(0.8)) | {"after": after})
        if self.chance(0.4):
            steps[-1]["body"].append(self.operation("raise", (), reach))
        return self.described("main", "graph", steps)

    def described(self, name, kind, steps):
        names = self.hooks("on_end", *["on_escalation"] * self.has("consensus"))
        return {
            "name": name,
            "kind": kind,
            "version": 1,
            "steps": steps,
            "turns": 1,
            "timeout": self.pick((0.3, 0.8, 2)) if self.has("run timeout", 0.5) else None,
            "grace": self.pick((0.02, 0.3, 1)),
            "hooks": {each: self.helper(self.chance(0.7)) for each in names},
            "budget": self.budget(),
        }

    def function(self, name, body, is_async):
        """One that has no policy, and does not fail by chance."""
        return dict.fromkeys(("pivot", "remote", "same_result", "breaker"), False) | {
            "name": name,
            "body": body,
            "is_async": is_async,
            "after": [],
            "acts": [],
            "tags": [],
            "undo": None,
            "timeout": None,
            "on_failure": "compensate",
            "takes": 0.002,
            "failures": {},
        }

    def called_step(self, name, reach=None, has_body=None):
        """It may call the steps that were made before it."""
        is_async = self.has("async", 0.4)
        has_body = bool(self.called) and self.has("nested", 0.5) if has_body is None else has_body
        reach = (reach or {}) | {"is_async": is_async}
        body = self.body(self.pick((1, 2, 2)), _OF_STEPS, reach) if has_body else []
        policies = [each for each in ("skip", "escalate", "fallback") if self.has(each, 0.4)]
        step = self.function(name, body, is_async) | self.action(FAILURES, (), None)
        step |= {"on_failure": self.pick(policies or ["compensate"]), "pivot": self.has("pivot", 0.25)}
        if self.has("breaker", 0.5):
            step |= {"breaker": self.pick(("fail", "wait")), "trips_after": self.pick((1, 1, 2))}
        if self.chance(0.9):
            step["undo"] = self.helper(self.has("busy undo", 0.5)) | {"unfinished": self.chance(0.8)}
        return step

    def helper(self, has_body):
        """A compensation or a hook."""
        body = self.body(1, ("start", "scope", "sleep", *AGENT_WORK), {}) if has_body and self.called else []
        return self.function("", body, False) | self.aside(None) | {"acts": []}

    def body(self, size, offered, reach, depth=0):
        """`reach` says which child and which handlers the function may use, and whether it is async."""
        excluded = {
            "children": not reach.get("child"),
            "entity": not reach.get("handlers"),
            "scope": depth >= _DEEPEST,
            "branches": depth >= _DEEPEST or not reach.get("is_async"),
            "differ": depth > 0,
            "consensus": depth > 0,
        }
        kinds = [each for each in offered if self.has(each) and not excluded.get(each)]
        kinds += ["branches"] * ("branches" in kinds)
        kinds += [each for each in kinds if each in self.theme]
        chosen = (self.pick(kinds) if kinds and self.chance(0.65) else "call" for _ in range(size))
        return [self.operation(kind, offered, reach, depth) for kind in chosen]

    def operation(self, kind, offered, reach, depth=0):
        pick = self.pick
        made = {"op": kind, "name": f"{kind}{next(self.serials)}", "caught": self.chance(0.7)}
        if kind in ("call", "differ"):
            made["step"] = pick([*self.called])
        elif kind == "start":
            made["how"] = pick(("gather", "gather", "first", "first", "select", "select", "leave"))
            has_child = reach.get("child") and self.chance(0.3)
            kinds = ["call"] * pick((1, 2, 2, 3)) + ["children"] * bool(has_child)
            made["members"] = [self.operation(each, (), reach) | {"how": "call"} for each in kinds]
            made["signals"] = ["go", "halt"][: pick((0, 1, 2))] if self.has("signal") else []
        elif kind == "scope":
            made["body"] = self.body(pick((1, 2, 3)), offered, reach, depth + 1)
            made["body"] += [self.operation("raise", (), reach) | {"share": 1}] if self.chance(0.6) else []
        elif kind == "branches":
            made["how"] = pick(("gather", "gather", "group", "race"))
            # The order of a commit, or of a start's handles, among branches is not the checker's to know.
            inner = [each for each in offered if each not in ("commit", "start", "children")]
            made["bodies"] = [
                self.body(pick((1, 1, 2)), inner, reach, depth + 1) for _ in range(pick((2, 3)))
            ]
        elif kind == "raise":
            made["share"] = pick((0.5, 1))
        elif kind == "sleep":
            made["seconds"] = pick((0, 0.1, 0.7))
        elif kind == "signal":
            made["signal"] = pick(("go", "go", "halt"))
        elif kind == "read":
            made["of"] = pick(("now", "uuid", "random"))
        elif kind == "checkpoint":
            made |= {"inside": self.inside(made["name"]), "flaky": self.has("error", 0.5)}
            made["takes"] = pick((0, 0.01, 0.3))
        elif kind in AGENT_WORK:
            # Outside a checkpoint, a pause in one of several branches would let real time decide their order.
            made |= self.agent_work(kind) | ({"pause": 0} if depth else {})
        elif kind == "children":
            made |= {"saga": reach["child"], "how": pick(("call", "call", "leave", "detach"))}
        elif kind == "entity":
            made |= {"how": pick(("call", "call", "call", "send", "delayed", "state")), "key": pick(KEYS)}
            made["handler"] = f"h{pick(reach['handlers'])}"
        if kind in ("start", "signal", "entity", "consensus"):
            made["timeout"] = pick((None, None, None, 0.1, 0.7))
        return made
