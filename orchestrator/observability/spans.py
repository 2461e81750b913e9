"""This module creates the OpenTelemetry spans of runs, attempts and questions.

A run's first event stores the parent span, so spans from different processes all belong to the same trace.
A call of a step likewise stores the span in which it was made.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, NonRecordingSpan, Span, SpanContext, SpanKind, StatusCode, TraceFlags
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from orchestrator.events.types import Failure, WaitEnded
from orchestrator.limits import MAX_TRACEBACK_CHARS, storable
from orchestrator.observability.error_text import Redactor
from orchestrator.rules.questions import question_id
from orchestrator.rules.seeds_and_hashes import derive
from orchestrator.rules.state import RunState, TaskState, WaitState
from orchestrator.saga.retry import RetryAfter

_W3C = TraceContextTextMapPropagator()


class Spans:
    """This class creates the spans of runs and attempts with one tracer provider."""

    def __init__(self, provider: trace.TracerProvider) -> None:
        self._tracer = provider.get_tracer("orchestrator")
        self._sampler = getattr(provider, "sampler", None)

    def begin(self, saga: str, run_id: str) -> str | None:
        """Starts the trace of a new run, and returns its `traceparent` header.

        The trace is linked to the caller's and is not part of it, because one caller may start any number of
        runs.
        """
        caller = trace.get_current_span().get_span_context()
        links = [Link(caller)] if caller.is_valid else []
        span = self._tracer.start_span(
            f"start {saga}", Context(), SpanKind.PRODUCER, _of_run(saga, run_id), links
        )
        span.end()
        return _header(trace.set_span_in_context(span, Context()))

    def traceparent(self, state: RunState) -> str | None:
        return _header(self._parent(state))

    def current(self) -> str | None:
        """Returns the `traceparent` header of the span that the calling code is in."""
        return _header(trace.set_span_in_context(trace.get_current_span(), Context()))

    @contextmanager
    def attempt(
        self, state: RunState, task: TaskState, attempt: int, worker: str, redactor: Redactor
    ) -> Iterator[None]:
        """Records a span around a worker's attempt at a task.

        If the step suspends to wait, or asks for a later retry with `RetryAfter`, the span ends without an
        error.
        """
        span = self._of_attempt(state, task, attempt, worker, None)
        with trace.use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
            try:
                yield
            except RetryAfter:
                raise
            except Exception as error:
                span.add_event("exception", _of_error(error, redactor))
                span.set_status(StatusCode.ERROR, type(error).__name__)
                raise

    def reported(
        self,
        state: RunState,
        task: TaskState,
        attempt: int,
        worker: str,
        since_us: int,
        error: Failure | None,
    ) -> None:
        """Records the span of an attempt that an external program made, after it has reported the outcome."""
        _ended(self._of_attempt(state, task, attempt, worker, since_us * 1_000), error, None)

    def question(self, state: RunState, wait: WaitState, ended: WaitEnded, ended_us: int) -> None:
        """Records the span of a question that has been answered or has timed out, without its values."""
        assert wait.question is not None
        own = {
            "step": ended.step,
            "question_id": question_id(state.id, wait.version),
            "question": wait.question.text,
            "outcome": ended.outcome,
            "answered_by": ended.answer and ended.answer.by,
        }
        attributes = _of_run(state.graph.plan.saga, state.id) | _prefixed(own)
        span = self._tracer.start_span(
            f"question {state.graph.plan.saga}",
            self._parent(state),
            attributes=attributes,
            start_time=wait.since_us * 1_000,
        )
        span.end(ended_us * 1_000)

    def ended(self, state: RunState) -> None:
        """Records the span that covers a whole run, after the run has ended."""
        saga = state.graph.plan.saga
        attributes = _of_run(saga, state.id) | {"orchestrator.status": state.status}
        for kind, amounts in (("spent", state.spent), ("budget", state.budget or {})):
            attributes |= _prefixed({f"{kind}.{name}": amount for name, amount in amounts.items()})
        span = self._tracer.start_span(
            f"run {saga}", self._parent(state), attributes=attributes, start_time=state.created_us * 1_000
        )
        _ended(span, None if state.status == "completed" else state.error, (state.ended_us or 0) * 1_000)

    def _of_attempt(
        self, state: RunState, task: TaskState, attempt: int, worker: str, since_ns: int | None
    ) -> Span:
        own = {
            "step": task.node.plan.name,
            "call": task.node.name if task.step_call else None,
            "role": task.role,
            "item": task.index,
            "attempt": attempt,
            "worker": worker,
        }
        attributes = _of_run(state.graph.plan.saga, state.id) | _prefixed(own)
        noun = "workflow" if state.is_workflow(task) else "step"
        name = f"{noun if task.role == 'do' else task.role} {task.node.plan.name}"
        caller = task.step_call.trace if task.step_call else None
        parent = _W3C.extract({"traceparent": caller}, Context()) if caller else self._parent(state)
        return self._tracer.start_span(name, parent, SpanKind.CONSUMER, attributes, start_time=since_ns)

    def _parent(self, state: RunState) -> Context:
        """Returns the trace context to which the run's spans belong.

        If tracing was off when the run started, the trace id is derived from the run's stored random seed, so
        that every process gets the same id.
        """
        if state.trace is not None:
            return _W3C.extract({"traceparent": state.trace}, Context())
        drawn = derive(state.seed, "trace")
        trace_id, span_id = int.from_bytes(drawn[:16]), int.from_bytes(drawn[16:24])
        is_kept = (
            self._sampler is None
            or self._sampler.should_sample(Context(), trace_id, "").decision.is_sampled()
        )
        parent = SpanContext(trace_id, span_id, True, TraceFlags(TraceFlags.SAMPLED if is_kept else 0))
        return trace.set_span_in_context(NonRecordingSpan(parent), Context())


spans_of = lru_cache(maxsize=1)(Spans)


def _of_run(saga: str, run_id: str) -> dict[str, Any]:
    return {"orchestrator.saga": saga, "orchestrator.run_id": run_id}


def _prefixed(attributes: dict[str, Any]) -> dict[str, Any]:
    return {f"orchestrator.{name}": value for name, value in attributes.items() if value is not None}


def _of_error(error: Exception, redactor: Redactor) -> dict[str, str]:
    """Returns the span attributes that OpenTelemetry's `record_exception` would set, without secrets."""
    kind = type(error)
    return {
        "exception.type": f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins."),
        "exception.message": storable(redactor.message(error)),
        "exception.stacktrace": storable(redactor.traceback(error, error.__traceback__), MAX_TRACEBACK_CHARS),
    }


def _header(context: Context) -> str | None:
    carrier: dict[str, str] = {}
    _W3C.inject(carrier, context)
    return carrier.get("traceparent")


def _ended(span: Span, error: Failure | None, at_ns: int | None) -> None:
    if error is not None:
        span.set_status(StatusCode.ERROR, str(error))
    span.end(at_ns)
