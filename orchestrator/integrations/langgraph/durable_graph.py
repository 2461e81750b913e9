"""This module defines `durable`, which makes a compiled graph record its work when a run invokes it.

Each pass of the run executes the graph from its input, and the recorded nodes return at once.
"""

import copy
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import aclosing, closing
from functools import cache
from typing import Any, TypeVar

from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import merge_configs
from langgraph.pregel import Pregel
from langgraph.types import Command, StateSnapshot

from orchestrator.durations import Duration, seconds
from orchestrator.errors import DefinitionError, short_repr
from orchestrator.integrations.langgraph.graph_copies import Graph, changed_copy
from orchestrator.integrations.langgraph.models import ModelWatcher
from orchestrator.integrations.langgraph.node_calls import Invocation, NodeEntry, current_entry
from orchestrator.integrations.langgraph.nodes import GraphRun
from orchestrator.integrations.langgraph.options import DEFAULT_STREAM, Options
from orchestrator.integrations.langgraph.questions import Questions, Stop
from orchestrator.integrations.langgraph.turns import Turn
from orchestrator.integrations.langgraph.values import encode
from orchestrator.integrations.recording import running_context
from orchestrator.limits import check_name, check_names
from orchestrator.rules.seeds_and_hashes import digest
from orchestrator.worker.context.context import AttemptContext
from orchestrator.worker.context.control_flow_exceptions import misuse

G = TypeVar("G", bound=Graph)

_INTERRUPT = "__interrupt__"
# Only an `@entrypoint` has this channel.
_PREVIOUS = "__previous__"


def durable(
    graph: G,
    *,
    stream: str | None = DEFAULT_STREAM,
    approvers: Iterable[str] | None = None,
    approval_timeout: Duration | None = None,
) -> G:
    """Returns a copy of a compiled graph or an agent that is durable inside a run, and unchanged outside one.

    Inside a run, each node, model call and tool call is recorded, and each interrupt becomes a question.
    The text of the models' answers goes to the run's stream of the name `stream`, unless a tool has asked
    for them. `approvers` and `approval_timeout` apply to the questions, as for `ctx.ask`.
    """
    if not isinstance(graph, Pregel):
        advice = " Call its compile() first." if hasattr(graph, "compile") else ""
        raise DefinitionError(
            f"durable() takes a compiled graph or an agent, not {short_repr(graph)}.{advice}"
        )
    if _PREVIOUS in graph.channels:
        raise DefinitionError(
            f"durable() cannot record the tasks of the @entrypoint {graph.name!r}. Declare that function as "
            "a @workflow, and its tasks with @step."
        )
    options = Options(
        None if stream is None else check_name(stream, "The stream's name", DefinitionError),
        None if approvers is None else tuple(check_names(approvers, "An approver", DefinitionError)),
        None if approval_timeout is None else seconds(approval_timeout, "approval_timeout"),
    )
    changed = copy.copy(graph)
    changed.__class__ = _durable_class(getattr(graph, "_plain_class", type(graph)), options)
    return changed


@cache
def _durable_class(plain: type, options: Options) -> Any:
    """Returns a subclass that holds the options, since LangGraph's copies keep a graph's class."""
    return type(plain.__name__, (_Durable, plain), {"_plain_class": plain, "_options": options})


class _Durable(Graph):
    """This class overrides the methods through which all others run a graph, or use its thread."""

    _options: Options

    def stream(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Iterator[Any]:
        if (ctx := running_context()) is None:
            yield from super().stream(input, config, **kwargs)
        elif (entry := current_entry()) is not None:
            with (nested := self._nested(entry, input)).raising_failures():
                yield from nested.graph.stream(nested.input(input), config, **kwargs)
        else:
            turn = self._turn(ctx, config, encode(input, "The graph's input"))
            turn.begin()
            rounds = _Rounds(ctx, turn, self._options, input, kwargs)
            while rounds.goes_on:
                with rounds.graph_run.raising_failures(), closing(rounds.start("stream")) as chunks:
                    yield from filter(rounds.is_shown, chunks)
                questions = rounds.questions(turn.graph.get_state(turn.latest_config))
                rounds.resume(questions.ask(ctx) if questions else False)
            turn.save()

    async def astream(
        self, input: Any, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        chunks: Any
        if (ctx := running_context()) is None:
            chunks = super().astream(input, config, **kwargs)
        elif (entry := current_entry()) is not None:
            chunks = _astream_nested(self._nested(entry, input), input, config, kwargs)
        else:
            chunks = self._astream_in_run(ctx, input, config, kwargs)
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk

    def get_state(self, config: RunnableConfig, *, subgraphs: bool = False) -> StateSnapshot:
        if (ctx := _outside_nodes()) is None:
            return super().get_state(config, subgraphs=subgraphs)
        (turn := self._turn(ctx, config, "get_state")).begin()
        return turn.graph.get_state(turn.config, subgraphs=subgraphs)

    async def aget_state(self, config: RunnableConfig, *, subgraphs: bool = False) -> StateSnapshot:
        if (ctx := _outside_nodes()) is None:
            return await super().aget_state(config, subgraphs=subgraphs)
        await (turn := self._turn(ctx, config, "get_state")).abegin()
        return await turn.graph.aget_state(turn.config, subgraphs=subgraphs)

    def bulk_update_state(self, config: RunnableConfig, supersteps: Any) -> RunnableConfig:
        if (ctx := _outside_nodes()) is None:
            return super().bulk_update_state(config, supersteps)
        (turn := self._turn(ctx, config, "update_state")).begin()
        turn.graph.bulk_update_state(turn.config, supersteps)
        turn.save()
        return turn.latest_config

    async def abulk_update_state(self, config: RunnableConfig, supersteps: Any) -> RunnableConfig:
        if (ctx := _outside_nodes()) is None:
            return await super().abulk_update_state(config, supersteps)
        await (turn := self._turn(ctx, config, "update_state")).abegin()
        await turn.graph.abulk_update_state(turn.config, supersteps)
        await turn.asave()
        return turn.latest_config

    async def _astream_in_run(
        self, ctx: AttemptContext, input: Any, config: RunnableConfig | None, keywords: dict[str, Any]
    ) -> AsyncIterator[Any]:
        turn = self._turn(ctx, config, encode(input, "The graph's input"))
        await turn.abegin()
        rounds = _Rounds(ctx, turn, self._options, input, keywords)
        while rounds.goes_on:
            with rounds.graph_run.raising_failures():
                async with aclosing(rounds.start("astream")) as chunks:
                    async for chunk in chunks:
                        if rounds.is_shown(chunk):
                            yield chunk
            questions = rounds.questions(await turn.graph.aget_state(turn.latest_config))
            rounds.resume(await questions.aask(ctx) if questions else False)
        await turn.asave()

    def _turn(self, ctx: AttemptContext, config: RunnableConfig | None, identity: Any) -> Turn:
        if "langgraph_node" in ensure_config(config).get("metadata", {}):
            raise misuse(
                f"The durable graph {self.name!r} is used by a graph that is not durable, or by an edge. Use "
                "it in a node, and pass the outer graph to durable()."
            )
        bound = (self.config or {}).get("configurable", {})
        own: RunnableConfig = {"configurable": {"thread_id": bound.get("thread_id")}}
        return Turn(ctx, changed_copy(self), merge_configs(own, config), identity)

    def _nested(self, entry: NodeEntry, input: Any) -> GraphRun:
        """Returns the execution of this graph as a part of the node that is running."""
        number = entry.number([self.name, encode(input, "The graph's input")])
        return GraphRun(entry.invocation, self, digest(entry.task.key, number), self._options)


class _Rounds:
    """`_Rounds` starts a graph, and starts it again each time that its interrupts have been answered."""

    def __init__(
        self, ctx: AttemptContext, turn: Turn, options: Options, input: Any, keywords: dict[str, Any]
    ) -> None:
        self.graph_run = GraphRun(Invocation(ctx), turn.graph, turn.id, options)
        self.goes_on = True
        self._turn, self._input, self._config = turn, self.graph_run.input(input), turn.config
        self._watcher = ModelWatcher(self.graph_run.invocation, options.stream)
        self._keywords = keywords
        self._is_resumed = False

    def start(self, method: str) -> Any:
        config = merge_configs(self._config, {"callbacks": [self._watcher]})
        # The run's record makes each node durable, so LangGraph needs a checkpoint only where it stops. But
        # "exit" does not save the end of a subgraph, which would then ask its answered question again.
        keywords = self._keywords | {"durability": "sync" if self._is_resumed else "exit"}
        return getattr(self.graph_run.graph, method)(self._input, config, **keywords)

    def is_shown(self, chunk: Any) -> bool:
        """Returns False for a chunk that reports an interrupt, or repeats an update from before one."""
        if self._keywords.get("version") == "v2":
            if chunk.get("interrupts"):
                return False
            data = chunk["data"]
        else:
            data = chunk[-1] if isinstance(chunk, tuple) and chunk else chunk
        if not isinstance(data, dict):
            return True
        return _INTERRUPT not in data and not (
            self._is_resumed and data.get("__metadata__") == {"cached": True}
        )

    def questions(self, state: StateSnapshot) -> Questions | None:
        """Returns what to ask before the graph can go on, or None if it has ended."""
        invocation, options = self.graph_run.invocation, self.graph_run.options
        stops, invocation.stops = invocation.stops, {}
        if not (stops or state.next):
            return None
        # An edge is not a node, but may interrupt too.
        stops = stops or {
            each.id: Stop(task.name, task.name, options, each.value, each.response_schema)
            for task in state.tasks
            for each in task.interrupts
        }
        return Questions(stops, state.next, options)

    def resume(self, answer: Command[Any] | bool) -> None:
        self.goes_on, self._is_resumed = answer is not False, True
        self._input, self._config = answer if isinstance(answer, Command) else None, self._turn.latest_config


async def _astream_nested(
    nested: GraphRun, input: Any, config: RunnableConfig | None, keywords: dict[str, Any]
) -> AsyncIterator[Any]:
    with nested.raising_failures():
        chunks: Any = nested.graph.astream(nested.input(input), config, **keywords)
        async with aclosing(chunks):
            async for chunk in chunks:
                yield chunk


def _outside_nodes() -> AttemptContext | None:
    """Returns the running `ctx`, unless the caller is a node, whose reads are recorded with its update."""
    return running_context() if current_entry() is None else None
