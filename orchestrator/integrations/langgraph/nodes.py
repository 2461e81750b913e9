"""This module records each node of a graph as a checkpoint, so that a replay gets its update at once.

Each entry of a node has one stored outcome, which is a dict with one of these keys. This is a stored format.

- `update`: the node has returned. `command`: a graph inside it has sent a command to its parent.
- `interrupts`: it has stopped, to ask these. `results` then has those of the calls that it made before.
- `refused`: the answer to its interrupt was not valid, so it asks again.

An outcome also has `streams` if the node's models have written text to any.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NoReturn

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph.channels import UntrackedValue
from langgraph.constants import START
from langgraph.errors import GraphBubbleUp, GraphInterrupt, ParentCommand, is_invalid_resume
from langgraph.pregel import Pregel
from langgraph.types import RetryPolicy, interrupt
from pydantic import ValidationError

from orchestrator.errors import InvalidInput
from orchestrator.integrations.langgraph import changes
from orchestrator.integrations.langgraph.failures import blames_answer, ends_attempt, translating_model_errors
from orchestrator.integrations.langgraph.graph_copies import Graph, changed_copy
from orchestrator.integrations.langgraph.message_ids import message_keys, with_message_ids
from orchestrator.integrations.langgraph.node_calls import (
    Invocation,
    ModelAnswer,
    NodeEntry,
    NodeTask,
    aonce,
    entered,
    once,
)
from orchestrator.integrations.langgraph.options import Options
from orchestrator.integrations.langgraph.questions import Stop
from orchestrator.integrations.langgraph.step_nodes import StepNode
from orchestrator.integrations.langgraph.threaded_steps import working
from orchestrator.integrations.langgraph.tools import with_recorded_tools
from orchestrator.integrations.langgraph.values import decode, encode
from orchestrator.integrations.recording import name_of_call, retract
from orchestrator.rules.lanes import shorten
from orchestrator.rules.seeds_and_hashes import digest
from orchestrator.saga.called_step import CalledStep
from orchestrator.worker.context.control_flow_exceptions import StoredDataMismatch

Outcome = dict[str, Any]

_LONG_TEXT = 200


class _NodeFailed(GraphBubbleUp):
    """This exception ends a graph once its running nodes have ended.

    For any other, LangGraph would cancel them, which would waste their model calls and undo their steps.
    """


class GraphRun:
    """A `GraphRun` is one execution of a graph or a subgraph. `key` is the same in every pass.

    `graph` is a copy whose nodes are recorded.
    """

    def __init__(self, invocation: Invocation, graph: Graph, key: str, options: Options) -> None:
        self.invocation, self.key, self.options = invocation, key, options
        self.message_keys = message_keys(graph)
        self.untracked = {name for name, each in graph.channels.items() if isinstance(each, UntrackedValue)}
        # The errors that have ended nodes for good, by the keys of their tasks.
        self.failures: dict[str, Exception] = {}
        # What has ended the pass in a node's thread, as a wait for a step does.
        self.ending: BaseException | None = None
        nodes = {
            name: each if name == START else each.copy({"bound": _RecordedNode(self, graph, name)})
            for name, each in graph.nodes.items()
        }
        self.graph = changed_copy(graph, nodes=nodes)

    def input(self, given: Any) -> Any:
        return with_message_ids(given, self.message_keys, self.key)

    @contextmanager
    def raising_failures(self) -> Iterator[None]:
        """Raises a failed node's own error. Of several, every pass chooses the same one."""
        try:
            with translating_model_errors():
                yield
            return
        except Exception as error:
            if self.ending is not None:
                raise self.ending from None
            if not isinstance(error, _NodeFailed):
                raise
            in_order = sorted(self.failures.items(), key=lambda pair: (ends_attempt(pair[1]), pair[0]))
        first, *others = {id(error): error for _, error in in_order}.values()
        context = first.__context__
        try:
            raise first
        finally:
            # A retry makes again only the calls whose errors are chained to the one that ended the attempt.
            chained = [*others, *filter(None, [context])]
            first.__context__ = (
                BaseExceptionGroup("Other nodes have failed too", chained) if others else context
            )


class _RecordedNode(Runnable[Any, Any]):
    """A `_RecordedNode` takes the place of a node's runnable for one `GraphRun`."""

    def __init__(self, graph_run: GraphRun, graph: Graph, name: str) -> None:
        self.name, self._graph_run, declared = name, graph_run, graph.nodes[name]
        self._policies = declared.retry_policy or graph.retry_policy or ()
        self._has_error_handler = name in graph.node_error_handler_map
        self._declared = declared.bound

    @cached_property
    def _action(self) -> Runnable[Any, Any]:
        if isinstance(step := getattr(self._declared, "func", None), CalledStep):
            return StepNode(step)
        return with_recorded_tools(self._declared)

    def invoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        assert config is not None
        task = self._task(config)
        with self._ending_pass(), self._failing(task):
            if isinstance(self._action, Pregel):
                with (subgraph := self._subgraph(self._action, task)).raising_failures():
                    return subgraph.graph.invoke(subgraph.input(input), config, **kwargs)
            execution = _Execution(self._graph_run, task, input, config)
            with working(self._graph_run.invocation.ctx):
                return execution.run(partial(self._action.invoke, input, config, **kwargs), self._is_step)

    async def ainvoke(self, input: Any, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        assert config is not None
        task = self._task(config)
        with self._failing(task):
            if isinstance(self._action, Pregel):
                with (subgraph := self._subgraph(self._action, task)).raising_failures():
                    return await subgraph.graph.ainvoke(subgraph.input(input), config, **kwargs)
            execution = _Execution(self._graph_run, task, input, config)
            return await execution.arun(partial(self._action.ainvoke, input, config, **kwargs), self._is_step)

    @property
    def _is_step(self) -> bool:
        return isinstance(self._action, StepNode)

    def _task(self, config: RunnableConfig) -> NodeTask:
        metadata, name = config["metadata"], str(self.name)
        # A `Send` has its index in the path.
        indexes = [each for each in metadata["langgraph_path"] if type(each) is int]
        key = digest(self._graph_run.key, metadata["langgraph_step"], name, indexes)
        return self._graph_run.invocation.tasks.setdefault(key, NodeTask(key, name))

    def _subgraph(self, graph: Graph, task: NodeTask) -> GraphRun:
        options = getattr(graph, "_options", self._graph_run.options)
        return GraphRun(self._graph_run.invocation, graph, task.key, options)

    @contextmanager
    def _ending_pass(self) -> Iterator[None]:
        """Holds back the end of a pass, or LangGraph would close its thread pool while nodes still use it."""
        try:
            yield
        except Exception:
            raise
        except BaseException as ending:
            self._graph_run.ending = self._graph_run.ending or ending
            raise _NodeFailed(f"Node {self.name!r} has ended the pass: {ending!r}") from None

    @contextmanager
    def _failing(self, task: NodeTask) -> Iterator[None]:
        """Lets LangGraph see only the errors that the node's retry policy or error handler deals with."""
        try:
            yield
        except GraphBubbleUp:
            raise
        except Exception as error:
            task.failures += 1
            policy = next((each for each in self._policies if _is_retried(each, error)), None)
            is_handled = self._has_error_handler or (policy and task.failures < policy.max_attempts)
            if is_handled and not (ends_attempt(error) or self._graph_run.failures):
                raise
            self._graph_run.failures[task.key] = error
            raise _NodeFailed(f"Node {self.name!r} has failed: {error!r}") from error


class _Execution:
    """An `_Execution` gets the outcome of one entry of a node, and hands it to LangGraph."""

    def __init__(self, graph_run: GraphRun, task: NodeTask, input: Any, config: RunnableConfig) -> None:
        self._graph_run, self._task, self._input = graph_run, task, input
        self._ctx = graph_run.invocation.ctx
        self._namespace: str = config["metadata"]["langgraph_checkpoint_ns"]
        self._name = f"node {shorten(task.node)} {digest(task.key, task.stops)[:12]}"
        # The last two are known only if the node's function has run in this pass.
        self._has_run = False
        self._interrupt: GraphInterrupt | None = None
        self._untracked: dict[str, Any] = {}

    def run(self, action: Callable[[], Any], is_step: bool) -> Any:
        def call(*, is_repeat: bool = False) -> Outcome:
            entry = self._enter(is_repeat)
            try:
                with entered(entry), translating_model_errors():
                    result = action()
            except Exception as error:
                if answer := self._reject_answer(entry, error):
                    self._ctx.checkpoint(answer.mark, lambda: answer.call)
                return _with_streams(entry, self._outcome_of_error(entry, error))
            return _with_streams(entry, self._outcome_of_result(entry, result))

        recorder = partial(self._ctx._checkpoints.checkpoint, self._name, value_type=Any, is_required=True)
        if is_step:
            return self._finish(once(self._name, lambda: self._outcome_of_step(action())))
        outcome = once(self._name, call, recorder)
        if self._must_repeat(outcome):
            call(is_repeat=True)
        return self._finish(outcome)

    async def arun(self, action: Callable[[], Any], is_step: bool) -> Any:
        async def call(*, is_repeat: bool = False) -> Outcome:
            entry = self._enter(is_repeat)
            try:
                with entered(entry), translating_model_errors():
                    try:
                        result = await action()
                    except Exception:
                        # The checkpoint of a model call that has failed ends a moment after the call.
                        if entry.model_calls:
                            await asyncio.wait(entry.model_calls)
                        raise
            except Exception as error:
                if answer := self._reject_answer(entry, error):
                    await self._ctx.acheckpoint(answer.mark, lambda: answer.call)
                return _with_streams(entry, self._outcome_of_error(entry, error))
            return _with_streams(entry, self._outcome_of_result(entry, result))

        async def call_step() -> Outcome:
            return self._outcome_of_step(await action())

        recorder = partial(self._ctx._checkpoints.acheckpoint, self._name, value_type=Any, is_required=True)
        outcome = await (aonce(self._name, call_step) if is_step else aonce(self._name, call, recorder))
        if self._must_repeat(outcome):
            await call(is_repeat=True)
        return self._finish(outcome)

    @cached_property
    def _state(self) -> dict[str, Any]:
        """The lists and texts in the node's input as JSON, since its update may repeat them."""
        fields = self._input if isinstance(self._input, dict) else getattr(self._input, "__dict__", {})
        state = {}
        for key, value in fields.items():
            if type(value) is list or (type(value) is str and len(value) > _LONG_TEXT):
                with suppress(InvalidInput):
                    state[key] = encode(value, "")
        return state

    def _enter(self, is_repeat: bool) -> NodeEntry:
        if not is_repeat:
            # No node begins after another has failed, or has ended the pass.
            if self._graph_run.ending is not None:
                raise self._graph_run.ending
            for error in list(self._graph_run.failures.values()):
                raise error
        # The node may change its input in place.
        _, self._has_run = self._state, True
        invocation, stream = self._graph_run.invocation, self._graph_run.options.stream
        return NodeEntry(invocation, self._task, self._namespace, stream, is_repeat=is_repeat)

    def _reject_answer(self, entry: NodeEntry, error: Exception) -> ModelAnswer | None:
        """Retracts and returns the model's answer that has made the node fail, if one has."""
        answer = entry.latest_answer
        if (
            not (answer and blames_answer(error))
            or entry.failure
            or entry.is_repeat
            or is_invalid_resume(error)
        ):
            return None
        if answer.stream is not None:
            retract(self._ctx, answer.call, answer.stream)
            entry.texts.remove(answer.call)
        return answer

    def _outcome_of_step(self, result: Any) -> Outcome:
        return {"update": self._encode(result)}

    def _outcome_of_result(self, entry: NodeEntry, result: Any) -> Outcome:
        if entry.failure is not None:
            raise entry.failure
        if isinstance(result, dict) and (untracked := self._graph_run.untracked & result.keys()):
            self._untracked = {key: result[key] for key in untracked}
            result = {key: value for key, value in result.items() if key not in untracked}
        whole = self._encode(result)
        short = changes.without_repeats(whole, self._state)
        return {"update": whole} if short == whole else {"update": short, "extends_state": True}

    def _outcome_of_error(self, entry: NodeEntry, error: Exception) -> Outcome:
        if entry.failure is not None and entry.failure is not error:
            raise entry.failure
        task = self._task
        if isinstance(error, ParentCommand):
            command = error.args[0]
            # A namespace has ids that differ from pass to pass.
            is_for_node = command.graph == self._namespace
            return {"command": self._encode(replace(command, graph=None) if is_for_node else command)}
        if isinstance(error, GraphInterrupt):
            self._interrupt = error
            asked = [{"value": each.value, "schema": each.response_schema} for each in error.args[0]]
            outcome = {"interrupts": encode(asked, f"The interrupt of node {task.node!r}")}
            outcome |= {"in_subgraph": task.has_stopped_in_subgraph}
        elif is_invalid_resume(error) and task.interrupts and not task.has_stopped_in_subgraph:
            outcome = {"refused": _problem_in(error)}
        else:
            # The text of `model.stream` belongs to the node's own checkpoint, and is retracted with it.
            entry.texts.remove(name_of_call(self._ctx))
            raise error
        return outcome | {"results": {key: task.results[key] for key in task.unstored}}

    def _encode(self, update: Any) -> Any:
        update = with_message_ids(update, self._graph_run.message_keys, self._name)
        return encode(update, f"The update of node {self._task.node!r}")

    def _must_repeat(self, outcome: Outcome) -> bool:
        """Takes in an outcome's results, and returns whether the node must run to reach its interrupt again.

        That is so once a graph inside it has stopped, whose state LangGraph needs in order to resume it.
        """
        self._task.results |= outcome.get("results", {})
        return bool(outcome.get("in_subgraph")) and self._interrupt is None

    def _finish(self, outcome: Outcome) -> Any:
        for stream in outcome.get("streams", ()):
            self._graph_run.invocation.current_texts().add(self._name, stream)
        if "command" in outcome:
            command = decode(outcome["command"])
            raise ParentCommand(replace(command, graph=command.graph or self._namespace))
        if "update" not in outcome:
            self._stop(outcome)
        stored = outcome["update"]
        update = decode(changes.with_repeats(stored, self._state) if "extends_state" in outcome else stored)
        return update | self._untracked if self._untracked else update

    def _stop(self, outcome: Outcome) -> NoReturn:
        """Raises the node's interrupt, and notes what to ask about it."""
        task, graph_run = self._task, self._graph_run
        if "refused" in outcome:
            # Each call tells LangGraph to keep one of the answers before the refused one.
            for _ in range(0 if self._has_run else len(task.asked) - 1):
                interrupt(None)
            stops = [replace(task.asked[-1], problem=outcome["refused"])]
        else:
            raised = self._interrupt or self._interrupt_again(outcome)
            task.interrupts = tuple(raised.args[0])
            asked = [{"value": each.value, "schema": each.response_schema} for each in task.interrupts]
            if len(asked) == len(outcome["interrupts"]) == 1:
                asked = decode(outcome["interrupts"])
            stops = [Stop(task.key, task.node, graph_run.options, **each) for each in asked]
            task.asked += stops
        task.stops, task.failures, task.unstored = task.stops + 1, 0, []
        for each, stop in zip(task.interrupts, stops, strict=True):
            # A subgraph's own node has already noted its interrupt.
            graph_run.invocation.stops.setdefault(each.id, stop)
        raise GraphInterrupt(task.interrupts)

    def _interrupt_again(self, outcome: Outcome) -> GraphInterrupt:
        """Returns the interrupt that the node raised in an earlier pass, without running the node."""
        if outcome["in_subgraph"]:
            raise StoredDataMismatch(
                f"Node {self._task.node!r} stopped at an interrupt in an earlier pass, but not in this one."
            )
        value = decode(outcome["interrupts"][0]["value"]) if outcome["interrupts"] else None
        try:
            # These calls return the node's earlier answers, and the one after them raises.
            while True:
                interrupt(value)
        except GraphInterrupt as raised:
            return raised


def _with_streams(entry: NodeEntry, outcome: Outcome) -> Outcome:
    return outcome | {"streams": streams} if (streams := entry.texts.streams) else outcome


def _is_retried(policy: RetryPolicy, error: Exception) -> bool:
    retry_on: Any = policy.retry_on
    if isinstance(retry_on, Sequence):
        return isinstance(error, tuple(retry_on))
    return isinstance(error, retry_on) if isinstance(retry_on, type) else bool(retry_on(error))


def _problem_in(error: Exception) -> str:
    faults = error.errors() if isinstance(error, ValidationError) else [{"msg": str(error)}]
    return "; ".join(str(each["msg"]) for each in faults)
