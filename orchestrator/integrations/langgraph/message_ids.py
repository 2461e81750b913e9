"""This module gives new messages ids that are the same in every pass.

LangGraph would give them random ids, and a recorded update that removes or replaces a message would then
miss it in a replay.
"""

import copy
import dataclasses
from collections.abc import Container, Iterator
from itertools import count
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage, convert_to_messages
from langgraph.graph.message import add_messages
from langgraph.types import Command, Overwrite
from pydantic import BaseModel

from orchestrator.integrations.langgraph.graph_copies import Graph
from orchestrator.rules.seeds_and_hashes import digest


def message_keys(graph: Graph) -> set[str]:
    """Returns the keys of a graph's state whose reducers turn dicts, pairs and texts into messages."""
    reducers = {
        key: getattr(channel, "operator", None) or getattr(channel, "reducer", None)
        for key, channel in graph.channels.items()
    }
    return {
        key
        for key, reducer in reducers.items()
        if getattr(getattr(reducer, "func", reducer), "__module__", None) == add_messages.__module__
    }


def with_message_ids(update: Any, keys: Container[str], seed: Any) -> Any:
    """Returns a graph's input or a node's update, with an id made from `seed` on each new message."""
    return _in_update(update, keys, (str(UUID(digest(seed, number), version=4)) for number in count()))


def _in_update(update: Any, keys: Container[str], ids: Iterator[str]) -> Any:
    if isinstance(update, Command):
        return dataclasses.replace(update, update=_in_update(update.update, keys, ids))
    if type(update) is list:
        return [_in_update(each, keys, ids) for each in update]
    if isinstance(update, dict):
        return {key: _in_value(value, key in keys, ids) for key, value in update.items()}
    if isinstance(update, BaseMessage):
        return _in_value(update, False, ids)
    if isinstance(update, BaseModel) or (dataclasses.is_dataclass(update) and not isinstance(update, type)):
        update = copy.copy(update)
        for key, value in list(getattr(update, "__dict__", {}).items()):
            vars(update)[key] = _in_value(value, key in keys, ids)
    return update


def _in_value(value: Any, holds_messages: bool, ids: Iterator[str]) -> Any:
    if isinstance(value, Overwrite):
        return Overwrite(_in_value(value.value, holds_messages, ids))
    if type(value) is list:
        return [_in_value(each, holds_messages, ids) for each in value]
    if holds_messages and isinstance(value, str | tuple | dict):
        [value] = convert_to_messages([value])
    if isinstance(value, BaseMessage) and value.id is None:
        return value.model_copy(update={"id": next(ids)})
    return value
