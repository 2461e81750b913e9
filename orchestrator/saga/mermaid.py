"""This module draws a saga or a run as a Mermaid flowchart."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from orchestrator.rules.graph import Graph, Node
from orchestrator.rules.state import CallState, TaskState
from orchestrator.text import counted

# Mermaid refuses a chart with more than 500 arrows.
_MAX_CALLS = 100

_COLOURS = {
    "#c8e6c9": ("completed",),
    "#bbdefb": ("preparing", "ready", "running", "waiting", "delayed"),
    "#ffe0b2": ("compensating", "compensated", "cancelled", "skipped"),
    "#ffcdd2": ("failed", "escalated"),
}


# Matches the characters of a name that are escaped, so that they are not read as Mermaid, Markdown or HTML.
_SPECIAL = re.compile(r"[^\w .,/-]|(?<![^\W_])_|_(?![^\W_])")


def flowchart(
    graph: Graph, statuses: Mapping[str, str] | None = None, calls: Sequence[CallState] = ()
) -> str:
    """Returns the flowchart of a saga.

    Given the `statuses` of a run's steps, it colours each step by status. It also draws the latest of the
    run's `calls` of steps, which must be in the order in which they began.
    """
    shown, statuses = calls[-_MAX_CALLS:], statuses or {}
    nodes = {f"s{node.index}": node for node in graph.nodes.values()}
    nodes |= {f"t{call.own.id}": call.own.node for call in shown}
    lines = [f'{key}["{_label(node, statuses.get(node.name))}"]' for key, node in nodes.items()]
    if left_out := len(calls) - len(shown):
        lines.append(f'earlier["{counted(left_out, "earlier call")}"]')
    lines += [f"s{graph.nodes[name].index} --> {key}" for key, node in nodes.items() for name in node.after]
    lines += _arrows_to_calls(shown, {node.name: key for key, node in nodes.items()})
    for number, (colour, alike) in enumerate(_COLOURS.items()):
        if members := [key for key, node in nodes.items() if statuses.get(node.name) in alike]:
            lines += [f"classDef c{number} fill:{colour},color:#000", f"class {','.join(members)} c{number}"]
    return "\n    ".join(["flowchart TD", *lines])


def _arrows_to_calls(calls: Sequence[CallState], keys: Mapping[str, str]) -> Iterator[str]:
    """Yields a dotted arrow from each caller to its first calls, and plain arrows on to those that followed.

    The calls that overlapped are side by side. `keys` has the identifier of each node that is drawn.
    """
    by_caller: dict[TaskState, dict[int, list[str]]] = {}
    for call in calls:
        by_caller.setdefault(call.task, {}).setdefault(call.level, []).append(keys[call.own.node.name])
    for caller, by_level in by_caller.items():
        levels = list(by_level.values())
        if origin := keys.get(caller.node.name):
            yield from (f"{origin} -.-> {key}" for key in levels[0])
        for before, after in pairwise(levels):
            if len(before) > 1 < len(after):
                # A junction keeps the number of arrows in proportion to the number of calls.
                yield f'j{after[0]}((" "))'
                yield from (f"{key} --> j{after[0]}" for key in before)
                before = [f"j{after[0]}"]
            yield from (f"{one} --> {other}" for one in before for other in after)


def _label(node: Node, status: str | None) -> str:
    plan = node.plan
    traits = {"each": plan.each, "when": plan.when, "pivot": plan.pivot, "remote": plan.remote}
    notes = [*(trait for trait, has in traits.items() if has), *([status] if status else [])]
    name = _SPECIAL.sub(lambda match: f"#{ord(match[0])};", node.name)
    return f"{name}<br>{', '.join(notes)}" if notes else name
