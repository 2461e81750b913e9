"""This module puts an event into words, for every report, command and page that tells a user what happened.

Each event type has one case below. `tests/events/test_descriptions.py` fails if a type has none.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from pydantic_core import to_json

from orchestrator.durations import in_words
from orchestrator.events import decisions, entities, facts_and_markers, snapshots, types
from orchestrator.events.decoding import EVENT_TYPES
from orchestrator.events.envelope import Event
from orchestrator.events.types import Payload, Role, TaskEvent
from orchestrator.limits import storable
from orchestrator.text import capitalize_first, counted, name_with_actor, via

_MAX_REASON_CHARS = 400
_MAX_CHOICE_CHARS = 80
_MAX_SIGNALS_NAMED = 12
_MAX_NAMES = 5

ROLE_NOUNS: dict[Role, str] = {
    "do": "step",
    "undo": "compensation",
    "prepare": "preparation",
    "fallback": "fallback",
    "hook": "hook",
    "deadline": "run",
    "wait": "wait",
}
ESCALATION_REASONS: dict[types.EscalationReason, str] = {
    "policy": "The step has failed permanently, and its on_failure is to escalate.",
    "pivot": "The run is past its pivot, so it cannot be undone.",
    "mismatch": "What is stored does not fit the code, or is missing. Deploy or restore, and then retry.",
    "exhausted": "It has failed permanently, and nothing can take its place.",
    "loop": "Triggers seem to be in a loop. `retry` lets this one run, and `abandon` drops it.",
    "limit": "The run has made as many calls as it may. Deploy code that continues as new, and then retry.",
}
_AFTER_FAILURE = {
    "skip": ", so it is undone and skipped",
    "fallback": ", so it is undone and its fallback runs",
    "stop": ", when its undo had already begun",
    "raise": ", so it is undone and its caller gets the error",
}
_RESOLUTIONS = {
    "retry": "gave {} a fresh set of attempts",
    "complete": "declared {} done",
    "skip": "had the run go on without {}",
    "compensate": "gave up on {}, and had the run undone",
    "abandon": "gave up on {}, and ended the run as it stood",
}
_CHILD_ORDERS = {
    "start": "to start",
    "stop": "to stop its steps",
    "undo": "to run its compensations",
    "abandon": "to end as it stands",
}
_SPAN_OUTCOMES: dict[type[Payload], str] = {
    types.TaskCompleted: "completed",
    types.TaskFailed: "failed",
    types.LeaseExpired: "lease expired",
    types.TaskReleased: "handed back",
    types.TaskDeferred: "asked to retry later",
    types.WaitStarted: "began to wait",
    types.TaskCancelled: "cancelled",
}


class Description(NamedTuple):
    """A `Description` is one event in words. `str()` joins its parts into a sentence.

    If `by` names who acted, then `what` starts with its verb, as in "cancelled the run". Otherwise `what` is
    a whole clause. `reason` is the error, or the reason that was given. `via` names the access token that
    acted on behalf of `by`, if the token has another name. The parts contain users' text, so escape them for
    display.
    """

    what: str
    reason: str = ""
    by: str | None = None
    via: str | None = None

    def __str__(self) -> str:
        return self.sentence()

    def sentence(self, max_reason_chars: int = _MAX_REASON_CHARS) -> str:
        """Returns the description as a sentence, with a long reason cut short."""
        text = (
            capitalize_first(self.what)
            if self.by is None
            else f"{name_with_actor(self.by, self.via)} {self.what}"
        )
        if self.reason:
            text += f": {storable(self.reason, max_reason_chars)}"
        return text if text.endswith((".", "!", "?")) else f"{text}."


@dataclass(frozen=True, slots=True)
class DecisionDetails:
    """`DecisionDetails` holds the state needed to describe an event of a vote, consensus or auction.

    `weights` maps each voter, member or bidder to its weight. A bid's cost and offers are described only if
    `is_bid_sealed` is false. `bid_shortfall` says why a bid does not meet the auction's requirements.
    """

    kind: decisions.DecisionKind | None = None
    weights: Mapping[str, float] = field(default_factory=dict)
    proposals: Sequence[Any] = ()
    is_bid_sealed: bool = True
    bid_shortfall: str | None = None


@dataclass(frozen=True, slots=True)
class EventDetails:
    """`EventDetails` holds what a description needs besides the event's data. Most of it is optional.

    Inputs, results and other values of users are shown as JSON of up to `max_value_chars` characters, and
    are left out if that is 0. Errors, reasons and a decision's choices are always shown. `claim` is the
    latest claim of the event's task. `failed_task` names the task whose failure began an undo. `run_age_s` is
    the time from the run's start to the event. `workflow` is the saga's name if the saga is a function.
    """

    stream: str
    actor: str
    max_value_chars: int = 0
    claim: types.TaskClaimed | None = None
    failed_task: str | None = None
    run_timeout_s: float | None = None
    run_age_s: float | None = None
    decision: DecisionDetails = DecisionDetails()
    workflow: str | None = None

    @property
    def subject(self) -> str:
        """The quoted id or name of the run, queue, worker or other object that the stream belongs to."""
        return repr(self.stream.partition(":")[2])

    def value(self, prefix: str, value: Any) -> str:
        """Returns `prefix` followed by a user's value, or nothing if the value is None or is not shown."""
        if value is None or not self.max_value_chars:
            return ""
        return prefix + short_json(value, self.max_value_chars)


def describe(event: Payload, details: EventDetails) -> Description:
    """Returns the description of an event of any type."""
    description = (
        _describe_task_event(event, details)
        if isinstance(event, TaskEvent)
        else _describe_run_event(event, details)
        or _describe_decision_event(event, details)
        or _describe_entity_event(event, details)
        or _describe_other_event(event, details)
    )
    if description is None:
        raise NotImplementedError(f"{type(event).__name__} has no description. Add one to {__name__}.")
    return Description(description) if isinstance(description, str) else description


def describe_event(event: Event, *, max_value_chars: int = 0) -> Description:
    """Returns the description of an `Event`, which is the form that `run.events()` returns."""
    details = EventDetails(event.stream, event.actor, max_value_chars)
    if event.emitted:
        return Description(_emission("a step", event.type, event.data, details))
    kind = EVENT_TYPES[event.type]
    # A sealed bid has had its cost removed, so it would fail validation.
    build = kind.model_construct if kind is decisions.BidEntered else kind
    return describe(build(**event.data), details)


def span_outcome(event: Payload) -> str:
    """Returns a word or two for how an event ended a task's span on a timeline, such as "lease expired"."""
    match event:
        case types.WaitEnded():
            return event.outcome.replace("_", " ")
        case types.EscalationResolved():
            return event.action
        case types.TaskDeferred(interrupted=True):
            return "interrupted"
    return _SPAN_OUTCOMES.get(type(event), "")


def task_name(step: str, role: Role, index: int | None, workflow: str | None = None) -> str:
    """Returns what a task is called in a sentence, such as "the compensation of step 'charge'".

    `workflow` is the name of the task's saga, if that is a function.
    """
    if role == "deadline":
        return "the run's timeout"
    noun = "hook" if role == "hook" else "workflow" if step == workflow else "step"
    name = f"{noun} {step!r}" + ("" if index is None else f" (item {index})")
    return name if role in ("do", "hook") else f"the {ROLE_NOUNS[role]} of {name}"


def task_name_of(event: TaskEvent, workflow: str | None = None) -> str:
    """Returns what the event's task is called in a sentence."""
    return task_name(event.step, event.role, event.index, workflow)


def short_json(value: Any, max_chars: int) -> str:
    """Returns a value as JSON. JSON that is longer than `max_chars` is cut, and ends with three dots."""
    # A character takes up to 4 bytes, so the rest of a large value need not be decoded.
    text = to_json(value)[: 4 * max_chars + 4].decode(errors="ignore")
    return text if len(text) <= max_chars else f"{text[: max_chars - 3]}..."


def show_choice(value: Any) -> str:
    """Returns a choice, proposal or participant of a vote or an auction as a `repr` of bounded length."""
    return storable(repr(value), _MAX_CHOICE_CHARS)


def list_names(names: Collection[str]) -> str:
    """Returns the first few names, separated by commas, and says how many more there are."""
    more = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(map(show_choice, islice(names, _MAX_NAMES))) + more


def list_amounts(amounts: Mapping[str, float]) -> str:
    """Returns a budget or some spending in words, such as "1,200 tokens, 0.25 dollars"."""
    return ", ".join(f"{amount:,} {name}" for name, amount in amounts.items()) or "nothing"


def _describe_run_event(event: Payload, details: EventDetails) -> Description | str | None:
    run = f"run {details.subject}"
    match event:
        case types.RunStarted():
            started = f"{run} of saga {event.saga!r} was started {_run_origin(event, details.actor)}"
            return started + details.value(", with input ", event.input)
        case types.UndoStarted(task=None, error=None):
            return Description("cancelled the run", event.reason, by=details.actor)
        case types.UndoStarted(task=None) if event.error:
            return Description(f"the run's undo began, to end as {event.outcome}", event.error.message)
        case types.UndoStarted(step=None):
            length = f" of {in_words(details.run_timeout_s)}" if details.run_timeout_s else ""
            return f"the run's undo began, because its timeout{length} was over"
        case types.UndoStarted():
            return f"the run's undo began, because {details.failed_task or f'step {event.step!r}'} had failed"
        case types.RunReleased():
            return f"{run} got its turn to start, or to run its compensations"
        case types.RunQueued():
            return f"{run} joined its entity's queue, since its delay was over"
        case types.InputReplaced():
            replaced = f"replaced the run's input{details.value(' with ', event.input)}"
            return Description(replaced + _delay(", to begin in ", event.delay), by=details.actor)
        case types.RunContinued():
            return f"{run} continued as new{details.value(', with input ', event.input)}"
        case types.SignalKept():
            return f"the unconsumed signal {event.name!r} was kept"
        case types.RunAbandoned():
            return Description("the run was abandoned", event.reason)
        case types.SignalReceived():
            sent = f"sent signal {event.name!r}{details.value(' with ', event.payload)}"
            return Description(sent, by=details.actor)
        case types.RunEnded():
            age = "" if details.run_age_s is None else f", {in_words(details.run_age_s)} after its start"
            unconsumed = islice(event.unconsumed.items(), _MAX_SIGNALS_NAMED)
            signals = ", ".join(f"{name!r} ({count:,})" for name, count in unconsumed)
            ended = f"{run} ended as {event.status}{age}"
            return f"{ended}. No step consumed these signals: {signals}" if signals else ended
        case types.RunReopened():
            return "the run was reopened, since there was more to undo"
        case types.DescendantSpent():
            return f"run {event.run!r} of its tree spent {list_amounts(event.amounts)}"
        case types.DescendantAsked():
            return f"run {event.run!r} of its tree asked a question"
        case types.DecisionEscalationReported():
            return Description(f"decision {event.decision!r} had escalated to an operator", event.why)
        case snapshots.RunSnapshot():
            return f"the run had ended as {event.status}, and was compacted. `explain` has its history"
    return None


def _run_origin(event: types.RunStarted, actor: str) -> str:
    source = event.source
    if event.lineage:
        return f"by its parent, run {event.lineage.parent!r}"
    if source and source.fact is not None:
        return f"by version {source.version} of fact {source.fact!r}, which {actor} wrote"
    if source and source.entity is not None:
        caller = actor if source.caller is None else f"run {source.caller!r}"
        return f"by {caller}, as a call of entity {source.entity!r} with the key {source.key!r}"
    if source:
        return f"as the award of auction {source.auction!r}"
    return f"by {actor}" + (f", as a rerun of {event.rerun_of!r}" if event.rerun_of else "")


def _describe_task_event(event: TaskEvent, details: EventDetails) -> Description | str | None:
    task, actor = task_name_of(event, details.workflow), details.actor
    if event.role == "wait" and isinstance(event, types.WaitStarted | types.WaitEnded):
        task = task_name(event.step, "do", event.index, details.workflow)
    match event:
        case types.StepCalled():
            return f"{task} was called{details.value(' with ', event.arguments or None)}"
        case types.TaskEnqueued():
            return f"{task} was enqueued{_delay(', to be ready in ', event.delay)}"
        case types.TaskDue():
            return f"{task} became ready after its delay"
        case types.TaskAssigned():
            return f"{task} went to the backlog of worker {event.worker!r}"
        case types.TaskStolen():
            return f"worker {event.worker!r} took {task} from the backlog of worker {event.victim!r}"
        case types.TaskClaimed():
            attempt = f", for attempt {event.attempt}" if event.attempt > 1 else ""
            return f"{task} was claimed by worker {event.worker!r}{attempt}"
        case types.TaskReleased():
            return f"{task} was handed back before it started"
        case types.TaskDeferred(interrupted=True):
            later = _delay(", and is tried again in ", event.delay)
            return f"{task} was interrupted because its event loop was blocked or its run was locked{later}"
        case types.TaskDeferred():
            return f"{task} asked to be tried again{_delay(' in ', event.delay)}"
        case types.TimeoutMoved(left=None):
            return f"the timeout of {task} was paused, because other code blocked its event loop"
        case types.TimeoutMoved():
            return f"the timeout of {task} was moved, and leaves it {in_words(event.left or 0)}"
        case types.LeaseExpired():
            attempt = f"attempt {details.claim.attempt} of " if details.claim else ""
            return f"the lease on {attempt}{task} expired, unrenewed by worker {event.worker!r}"
        case types.TaskCompleted(continues=True):
            return f"{task} asked to continue as new"
        case types.TaskCompleted():
            return f"{task} completed{details.value(' with ', event.result)}"
        case types.TaskFailed():
            return Description(_failure(event, task, details.claim), str(event.error))
        case types.TaskEscalated():
            return Description(f"{task} was escalated to an operator", ESCALATION_REASONS[event.why])
        case types.EscalationResolved():
            resolution = _RESOLUTIONS[event.action].format(task)
            return Description(resolution, event.reason, event.by, via(event.by, actor))
        case types.TaskCancelled():
            return f"{task} was cancelled"
        case types.StopRequested():
            return f"{task} was asked to stop, in order to be undone"
        case types.CallsCancelled():
            return f"{task} cancelled {list_names(event.names)}"
        case types.WorkCommitted():
            return f"{task} committed, so what has completed is final"
        case types.LabelsSet():
            return f"{task} set the labels {list_names(event.labels)}"
        case types.ValuePublished():
            return f"{task} published {event.key!r}{details.value(' = ', event.value)}"
        case types.ChunksWritten():
            chunks = counted(len(event.values), "chunk")
            return f"{task} wrote {chunks} to stream {event.name!r}{details.value(': ', event.values)}"
        case types.ChunksRetracted():
            return f"{task} had {counted(event.count, 'chunk')} retracted from stream {event.name!r}"
        case types.Spent():
            verb, over = "was not allowed to spend" if event.refused else "spent", event.overrun
            budget = over and f"{list_amounts({over.name: over.budget})} of run {over.run!r}"
            spent = f"{task} {verb} {list_amounts(event.amounts)}"
            return f"{spent}, past the budget of {budget}" if budget else spent
        case types.StateChanged():
            return f"{task} changed its entity's state{details.value(' to ', event.state)}"
        case types.StepSkipped():
            return f"{task} was skipped"
        case types.LateResult():
            result = details.value(", with ", event.result)
            return f"worker {actor!r} completed {task} too late, after it had lost its claim{result}"
        case types.LateEnding():
            return f"worker {actor!r} went on with {task} after it had lost its claim, with no result"
        case types.ResultDisputed():
            return f"a late result of {task} differs from the recorded one"
        case types.ItemsListed():
            return f"{task} listed {counted(len(event.items), 'item')}"
        case types.RoutesListed():
            return f"{task} computed the key and affinity of {counted(len(event.routes), 'task')}"
        case types.AnswersStored():
            return f"{task} stored {counted(len(event.answers), 'value')} that it had read"
        case types.Checkpointed(effect="request"):
            return f"{task} made the request {event.name!r}"
        case types.Checkpointed():
            return f"{task} stored {event.name!r}{details.value(' = ', event.value)}"
        case types.OwnershipTaken():
            return f"{task} became the owner of {event.owned.kind} {event.owned.id!r}"
        case types.Emitted():
            return _emission(task, event.type, event.data, details)
        case types.WaitStarted() if event.question:
            whom = f" of {list_names(event.question.approvers)}" if event.question.approvers else ""
            asked = f"{task} asked a question{whom}{details.value(' about ', event.question.subject)}"
            return Description(asked, event.question.text)
        case types.WaitEnded() if event.answer:
            answered = f"answered the question of {task}{details.value(' with ', event.answer.value)}"
            return Description(answered, event.answer.reason, event.answer.by, via(event.answer.by, actor))
        case types.WaitStarted():
            return f"{task} began to wait for {_awaited(event)}"
        case types.WaitEnded(outcome="failed", call=str()):
            return f"{task} waited for {event.call!r}, which failed"
        case types.WaitEnded(outcome="failed"):
            return f"{task} waited for child run {event.child!r}, which did not complete"
        case types.WaitEnded(outcome="timed_out"):
            return f"the wait {event.name!r} of {task} timed out"
        case types.WaitEnded():
            return Description(f"the wait {event.name!r} of {task} ended", event.outcome)
        case types.ChildSpawned():
            return f"{task} started child {event.name!r}, as run {event.child!r}"
        case types.ChildrenDropped():
            return f"{task} ended without {counted(len(event.children), 'child run')}, which will be undone"
        case types.ChildTold():
            return f"child run {event.child!r} was told {_CHILD_ORDERS[event.order]}"
        case types.ChildEnded():
            return f"child run {event.child!r} ended as {event.status}"
        case types.ChildReopened():
            return f"child run {event.child!r} was reopened, since there was more to undo"
        case types.ChildPivoted(passed=True):
            return f"child run {event.child!r} passed a pivot, so this run can no longer be undone either"
        case types.ChildPivoted():
            return f"the pivot of child run {event.child!r} no longer keeps this run from being undone"
    return None


def _failure(event: types.TaskFailed, task: str, claim: types.TaskClaimed | None) -> str:
    then = _AFTER_FAILURE.get(event.then) or _delay(", and is retried in ", event.retry_in)
    if not event.fence:
        return f"{task} was not tried{then}"
    if event.revoked and event.fault == "other":
        return f"{task} had no attempt left{then}"
    failed = "failed" if event.fault == "error" else "failed permanently"
    last = ", its last," if event.then not in ("retry", "stop") and event.fault == "error" else ""
    worker = f" on worker {claim.worker!r}" if claim else ""
    return f"attempt {event.attempt} of {task}{last} {failed}{worker}{then}"


def _awaited(event: types.WaitStarted) -> str:
    members = " and ".join(
        noun for noun, names in (("calls", event.calls), ("children", event.children)) if names
    )
    match event.kind:
        case "gather" | "first":
            return f"{'the first of ' if event.kind == 'first' else ''}its {members} ({event.name!r})"
        case "select":
            return f"the first of {list_names([*event.signals, *event.calls, *event.children])}"
        case "undo":
            return f"the undo of a scope's {members}"
        case "outcomes":
            return list_names(event.calls) or "the next of its calls and waits to end"
        case "entity":
            return f"run {event.topic!r} of an entity"
    awaited = event.topic or event.signal or event.name
    return f"{event.kind} {awaited!r}" + ("" if awaited == event.name else f" ({event.name!r})")


def _emission(task: str, event_type: str, data: dict[str, Any], details: EventDetails) -> str:
    return f"{task} emitted {event_type!r}{details.value(' with ', data)}"


def _delay(prefix: str, seconds: float) -> str:
    return prefix + in_words(seconds) if seconds else ""


def _describe_decision_event(event: Payload, details: EventDetails) -> Description | str | None:
    """Describes an event of a vote, consensus or auction, in the present tense like a meeting's minutes."""
    actor, decision = details.actor, details.decision

    def done_by(name: str, what: str, reason: str) -> Description:
        return Description(what, reason, name, via(name, actor))

    match event:
        case decisions.DecisionOpening():
            by = actor if event.run is None else f"step {event.step!r} of run {event.run!r}"
            among = f" among {list_names(decision.weights)}" if decision.weights else ""
            proposing = f", proposing {show_choice(decision.proposals[0])}" if decision.proposals else ""
            kind = type(event).__name__.removesuffix("Opened").lower()
            return Description(f"opens the {kind}{among} for {in_words(event.timeout)}{proposing}", by=by)
        case decisions.ProposalMade():
            return done_by(event.by, f"proposes {show_choice(event.proposal)}", event.reason)
        case decisions.BallotCast():
            return done_by(event.voter, _ballot(event, decision), event.reason)
        case decisions.BidEntered() if decision.is_bid_sealed:
            return done_by(event.bidder, "makes a sealed bid", "")
        case decisions.BidEntered():
            offers = "".join(f", {name} {show_choice(offer)}" for name, offer in event.offers.items())
            shortfall = f", which falls short: {decision.bid_shortfall}" if decision.bid_shortfall else ""
            return done_by(event.bidder, f"bids {event.cost}{offers}{shortfall}", event.reason)
        case decisions.TermBegan():
            noun = "round" if decision.kind == "auction" else "term"
            return Description(f"{noun} {event.term} begins", event.why)
        case decisions.DecisionMade():
            how = event.how.replace("_", "-")
            return Description(f"the choice is {show_choice(event.choice)}, by {how}", event.why)
        case decisions.DecisionEscalated():
            return Description("it is escalated to an operator", event.why)
        case decisions.DecisionResolved():
            choice = "" if event.choice is None else f", with {show_choice(event.choice)}"
            return done_by(event.by, f"answers {event.action}{choice}", event.reason)
        case decisions.DecisionOverridden():
            return done_by(event.by, f"overrides it with {show_choice(event.choice)}", event.reason)
        case decisions.DecisionWithdrawn():
            return Description("it is withdrawn", event.why)
        case decisions.OutcomeRead():
            return Description("reads the outcome", by=f"step {event.step!r} of run {event.run!r}")
        case decisions.AwardOffered():
            return f"task {event.run!r} is pinned to {event.bidder!r}"
        case decisions.AwardAccepted():
            return Description("claims the task", by=event.bidder)
        case decisions.AwardLost():
            is_declined_by_token = event.why.startswith(decisions.DECLINED) and via(event.bidder, actor)
            declined = f", which {actor!r} declines in that name" if is_declined_by_token else ""
            return Description(f"{event.bidder!r} loses the award{declined}", event.why)
        case decisions.AwardEnded():
            return f"the task of {event.bidder!r} is {event.status}"
    return None


def _ballot(ballot: decisions.BallotCast, decision: DecisionDetails) -> str:
    if decision.kind == "consensus":
        return (
            f"votes for {show_choice(decision.proposals[ballot.proposal])}" if ballot.choice else "votes no"
        )
    votes = f"votes {show_choice(ballot.choice)}"
    if decision.kind is None:
        return votes
    weight = decision.weights.get(ballot.voter)
    return f"{votes}, with weight {weight:g}" if weight else f"{votes}, as tie-breaker"


def _describe_other_event(event: Payload, details: EventDetails) -> Description | str | None:
    name, actor = details.subject, details.actor
    match event:
        case types.PlanRecorded():
            return f"the plan of version {event.plan.version} of saga {event.plan.saga!r} was recorded"
        case types.BreakerCounted():
            return f"breaker {name} has counted {counted(event.failures, 'failure')} in a row"
        case types.BreakerOpened():
            return f"breaker {name} opened, after too many failures in a row"
        case types.BreakerHalfOpened():
            return f"breaker {name} let a task of run {event.run!r} probe the service"
        case types.BreakerClosed():
            return f"breaker {name} closed"
        case types.ScheduleSet():
            when = f"{event.cron!r} in {event.timezone}"
            return Description(f"set schedule {name} to start saga {event.saga!r} at {when}", by=actor)
        case types.ScheduleFired():
            missed = ", after earlier times were missed" if event.missed else ""
            return f"schedule {name} started run {event.run!r}{missed}"
        case types.ScheduleRemoved():
            return Description(f"removed schedule {name}", by=actor)
        case types.QueueConfigured():
            settings = details.value(" with ", event.settings.model_dump(exclude_defaults=True))
            return f"queue {name} was configured{settings}"
        case types.QueuePaused():
            return Description(f"paused queue {name}", by=actor)
        case types.QueueResumed():
            return Description(f"resumed queue {name}", by=actor)
        case types.WorkerJoined():
            return f"worker {name} started"
        case types.WorkerDraining():
            return f"worker {name} stopped claiming, to finish the tasks that it held"
        case types.WorkerStopped():
            return f"worker {name} stopped"
        case types.WorkerDied():
            return f"worker {name} stopped sending heartbeats, and was marked dead"
        case types.WorkerRecovered():
            return f"worker {name} was heard from again"
        case facts_and_markers.FactWritten():
            return Description(f"wrote fact {event.key!r}{details.value(' = ', event.value)}", by=actor)
        case facts_and_markers.FactTypeSet():
            return f"the facts that match {name} {'now' if event.typed else 'no longer'} have a type"
        case facts_and_markers.MarkerClaimed():
            return f"agent {event.agent!r} claimed marker {event.key!r} for {in_words(event.ttl)}"
        case facts_and_markers.MarkerReleased():
            return f"agent {event.agent!r} released marker {event.key!r}"
        case facts_and_markers.MarkerExpired():
            return f"the claim of agent {event.agent!r} on marker {event.key!r} expired"
        case facts_and_markers.TriggerSet():
            return f"saga {name} is now triggered by the facts that match {list_names(event.patterns)}"
        case facts_and_markers.TriggerRemoved():
            return f"saga {name} is no longer triggered by facts"
        case types.TokenIssued():
            return Description(f"issued token {name}, with the scopes {', '.join(event.scopes)}", by=actor)
        case types.TokenRevoked():
            return Description(f"revoked token {name}", by=actor)
        case snapshots.ArchiveWritten():
            return f"{counted(event.events, 'event')} of {counted(event.runs, 'run')} went to an archive file"
    return None


def _describe_entity_event(event: Payload, details: EventDetails) -> str | None:
    entity = f"entity {details.subject}"
    match event:
        case entities.EntityCalled():
            behind = f", behind {counted(event.waiting, 'other call')}" if event.waiting else ""
            return f"{entity} accepted run {event.run!r}{behind}"
        case entities.EntityCallAwaited():
            return f"run {event.current!r} of {entity} began to wait for run {event.awaits[-1][1]!r}"
        case entities.EntityCallEnded():
            state = details.value(", and left the state ", event.state)
            return f"run {event.run!r} of {entity} ended as {event.status}{state}"
        case entities.BurstStarted():
            return f"a new burst of debounced starts began, with run {event.run!r}"
    return None
