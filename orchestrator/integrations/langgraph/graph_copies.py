"""This module makes changed copies of compiled graphs, so that the user's own graph stays as it is."""

import copy
from typing import Any

from langgraph.pregel import Pregel

Graph = Pregel[Any, Any, Any, Any]


def changed_copy(graph: Graph, **attributes: Any) -> Graph:
    """Returns a copy with other attributes, and without what `durable` has added to the graph.

    LangGraph's own `copy` would validate the whole graph again.
    """
    changed = copy.copy(graph)
    changed.__class__ = getattr(graph, "_plain_class", type(graph))
    vars(changed).update(attributes)
    return changed
