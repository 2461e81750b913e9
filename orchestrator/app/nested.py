"""Runs that a step starts. Their ids derive from the step's task, so that no later pass starts them again."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from orchestrator import running
from orchestrator.app.runtime import Runtime
from orchestrator.engine.runs import NewRun
from orchestrator.errors import InvalidInput
from orchestrator.events.envelope import RUN_PREFIX
from orchestrator.observing import tracing
from orchestrator.projections.runs import of_streams
from orchestrator.rules.keys import digest
from orchestrator.rules.lanes import brief
from orchestrator.running import Asked, Request
from orchestrator.saga.program import Program


class Refusal(NamedTuple):
    """In place of an input that its validators refuse now, though an earlier pass may have stored it."""

    input: Any
    error: InvalidInput


@contextmanager
def starting(runtime: Runtime, program: Program, new: list[NewRun], *, in_session: bool) -> Iterator[bool]:
    """Gives whether they have yet to be started."""
    saga, codec = program.graph.plan.saga, program.input
    given = [run.stream.removeprefix(RUN_PREFIX) for run in new if run.may_exist]

    def stored() -> dict[str, Any]:
        streams = [run.stream for run in new]
        found = runtime.read(lambda connection, plans: list(of_streams(connection, plans, streams)))
        inputs = {RUN_PREFIX + status.id: status._stored() for status in found}
        return {stream: inputs[stream] for stream in streams if stream in inputs}

    def settle_refusals() -> None:
        refused = [run for run in new if isinstance(run.command.input, Refusal)]
        earlier = stored() if refused else {}
        for run in refused:
            if run.stream not in earlier or not codec.repeats(run.command.input.input, earlier[run.stream]):
                raise run.command.input.error
            run.command.input = earlier[run.stream]

    def same(earlier: list[Any]) -> bool:
        inputs = [run.command.input for run in new]
        return not earlier or (len(earlier) == len(inputs) and all(map(codec.repeats, inputs, earlier)))

    def asked(request: Request) -> Asked:
        for index, run in enumerate(new):
            if not run.may_exist:
                run_id = f"{request.at_us:013x}{digest(request.token, index)[:19]}"
                run.stream, run.may_exist = RUN_PREFIX + run_id, True
        settle_refusals()
        return Asked([run.command.input for run in new], lambda: [*stored().values()], same)

    stem = f"start {brief(saga)}" + (f" as {brief(' '.join(given))}" if given else "")
    inputs = [repr(each.input) if isinstance(each := run.command.input, Refusal) else each for run in new]
    with running.requesting(stem, inputs, asked, in_session=in_session) as request:
        settle_refusals()
        is_due = request is None or not request.is_done
        if is_due and (spans := tracing.spans()):
            for run in new:
                run.command.trace = spans.begin(saga, run.stream.removeprefix(RUN_PREFIX))
        with nullcontext() if request is None or given else request.sparing_own():
            yield is_due
