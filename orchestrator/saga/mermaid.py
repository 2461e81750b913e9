"""This module draws a saga or a run as a Mermaid flowchart."""

import re
from collections.abc import Mapping

from orchestrator.rules.graph import Graph, Node

_COLOURS = {
    "#c8e6c9": ("completed",),
    "#bbdefb": ("preparing", "ready", "running", "waiting", "delayed"),
    "#ffe0b2": ("compensating", "compensated", "cancelled", "skipped"),
    "#ffcdd2": ("failed", "escalated"),
}


# Matches the characters of a name that are escaped, so that they are not read as Mermaid, Markdown or HTML.
_SPECIAL = re.compile(r"[^\w .,/-]|(?<![^\W_])_|_(?![^\W_])")


def flowchart(graph: Graph, statuses: Mapping[str, str] | None = None) -> str:
    """Returns the flowchart of a saga.

    Given the `statuses` of a run's steps, it colours each step by status.
    """
    nodes, statuses = graph.nodes.values(), statuses or {}
    lines = [f's{node.index}["{_label(node, statuses.get(node.name))}"]' for node in nodes]
    lines += [f"s{graph.nodes[name].index} --> s{node.index}" for node in nodes for name in node.after]
    for number, (colour, alike) in enumerate(_COLOURS.items()):
        if members := [f"s{node.index}" for node in nodes if statuses.get(node.name) in alike]:
            lines += [f"classDef c{number} fill:{colour},color:#000", f"class {','.join(members)} c{number}"]
    return "\n    ".join(["flowchart TD", *lines])


def _label(node: Node, status: str | None) -> str:
    plan = node.plan
    traits = {"each": plan.each, "when": plan.when, "pivot": plan.pivot, "remote": plan.remote}
    notes = [*(trait for trait, has in traits.items() if has), *([status] if status else [])]
    name = _SPECIAL.sub(lambda match: f"#{ord(match[0])};", node.name)
    return f"{name}<br>{', '.join(notes)}" if notes else name
