"""Tells a failing seed's story: the rules that it broke, what led up to the first, and how to replay it."""

import json
from textwrap import indent, shorten

_LEFT_OUT = (
    "step",
    "role",
    "index",
    "compensation",
    "took_us",
    "seed",
    "plan",
    "proof",
    "asked",
    "hash",
    "archive",
    "place",
    "required",
    "arguments",
)
_MOST_VIOLATIONS = 5


def replay_command(seed, broken=None):
    return f"python -m tests.simulator --seed {seed}" + (f" --break {broken}" if broken else "")


def headline(violation):
    where = f", at {violation.stream} version {violation.version}" if violation.stream else ""
    return f"{violation.check} is broken: {violation.clause}{where}"


def story(evidence, violations, broken=None):
    """With the history of the first violation's family of runs, or else the whole log."""
    scenario, culprit = evidence.scenario, violations[0] if violations else None
    family = culprit.stream.partition("/")[0] if culprit and culprit.stream else ""
    lines = [
        f"Seed {scenario['seed']}, on {'a server' if scenario['server'] else 'one writer'}'s terms.",
        f"Features: {', '.join(scenario['features'])}.",
        "",
    ]
    told = [
        (commit.at, _event(row, culprit))
        for commit in evidence.commits
        for row in evidence.tape[commit.first - 1 : commit.last]
        if row[1].startswith(family)
        or not row[1].startswith(("run:", "plan:"))
        or "entity" in scenario["features"]
    ]
    for victim, began, _, kind in evidence.disturbances:
        told.append(
            (began, f"   ** {kind}" + ("" if victim is None else f" of {evidence.processes[victim].name}"))
        )
    lines += [f"{at:7.3f} {text}" for at, text in sorted(told, key=lambda each: each[0])]
    lines.append("")
    for violation in violations[:_MOST_VIOLATIONS]:
        lines.append(headline(violation))
        if violation.detail is not None:
            lines.append(indent(str(violation.detail), "    "))
    if not violations:
        lines.append("Every check holds.")
    return "\n".join([*lines, f"Replay: {replay_command(scenario['seed'], broken)}"])


def _event(row, culprit):
    _, stream, version, kind, _, _, actor, _, text, _ = row
    data = json.loads(text)
    task = " ".join(str(data[name]) for name in ("role", "step", "index") if name in data)
    if "error" in data:
        data["error"] = data["error"]["type"]
    rest = " ".join(f"{name}={value}" for name, value in data.items() if name not in _LEFT_OUT)
    mark = "->" if culprit and (culprit.stream, culprit.version) == (stream, version) else "  "
    return f"{mark} " + shorten(f"{stream} {version} {kind} {task} {rest} ({actor})", 180)
