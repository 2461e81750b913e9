"""The keywords of a step and of a compensation, checked and turned into parts of a plan."""

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypedDict, get_args

from orchestrator.durations import Duration, seconds
from orchestrator.errors import DefinitionError, nearest
from orchestrator.events.plan import ActionPlan, OnFailure, StepPlan
from orchestrator.limits import MAX_PRIORITY, check_choice, check_int, check_name, check_names
from orchestrator.saga import breaker
from orchestrator.saga.breaker import Breaker
from orchestrator.saga.retry import COMPENSATION_RETRY, STEP_RETRY, Retry, plan_of

if TYPE_CHECKING:
    from orchestrator.saga.step import Step


Each: TypeAlias = Callable[[Any], Iterable[Any] | AsyncIterable[Any] | Awaitable[Iterable[Any]]]
Section = Literal["do", "undo", "breaker"]


class ActionOptions(TypedDict, total=False):
    queue: str
    retry: Retry | None
    timeout: Duration | None
    requires: Iterable[str]
    pin: str | None


class StepOptions(ActionOptions, total=False):
    after: "Step[Any] | str | Iterable[Step[Any] | str] | None"
    priority: int
    on_failure: OnFailure | Callable[[Any, Any], Any]
    pivot: bool
    when: Callable[[Any], Any] | None
    breaker: Breaker | None
    key: Callable[[Any], Any] | None
    affinity: Callable[[Any], Any] | None


class AllStepOptions(StepOptions, total=False):
    """`each` is apart, since it changes the type of the step's result."""

    each: Each | None


class CompensationOptions(ActionOptions, total=False):
    unfinished: bool


def step_plan(name: str, after: tuple[str, ...], options: AllStepOptions, *, remote: bool) -> StepPlan:
    what = f"step {name!r}"
    _refuse_unknown(options, [*AllStepOptions.__optional_keys__, "name"], what)
    on_failure = options.get("on_failure", "compensate")
    priority, guard = options.get("priority", 0), options.get("breaker")
    return StepPlan(
        name=name,
        after=after,
        priority=check_int(priority, f"The priority of {what}", -MAX_PRIORITY, MAX_PRIORITY, DefinitionError),
        remote=remote,
        on_failure="fallback"
        if callable(on_failure)
        else check_choice(on_failure, f"on_failure of {what}", get_args(OnFailure), DefinitionError),
        do=_action_plan(options, STEP_RETRY, what),
        pivot=bool(options.get("pivot")),
        when=options.get("when") is not None,
        each=options.get("each") is not None,
        key=options.get("key") is not None,
        affinity=options.get("affinity") is not None,
        breaker=None if guard is None else breaker.plan_of(guard),
    )


def with_compensation(step: StepPlan, options: CompensationOptions) -> StepPlan:
    what = f"the compensation of step {step.name!r}"
    _refuse_unknown(options, CompensationOptions.__optional_keys__, what)
    # An undo calls the same service as its step, so it needs the same workers.
    inherited: ActionOptions = {"queue": step.do.queue, "requires": step.do.requires, "pin": step.do.pin}
    undo = _action_plan(inherited | options, COMPENSATION_RETRY, what)
    return step.model_copy(update={"undo": undo, "undo_unfinished": bool(options.get("unfinished", True))})


def own_settings(step: str, options: StepOptions, undo: ActionOptions) -> Iterator[tuple[str, Section, str]]:
    """The settings that the code gives this step, of those that a policy file has too."""
    actions: dict[Section, ActionOptions] = {"do": options, "undo": undo}
    for section, action in actions.items():
        if retry := action.get("retry"):
            yield from ((step, section, key) for key in retry._given)
        if "timeout" in action:
            yield step, section, "timeout"
    if guard := options.get("breaker"):
        yield from ((step, "breaker", key) for key in (*guard._given, "enabled"))


def hook_plan(name: str, options: ActionOptions) -> ActionPlan:
    _refuse_unknown(options, ActionOptions.__optional_keys__, name)
    return _action_plan(options, COMPENSATION_RETRY, name)


def _action_plan(options: ActionOptions, retry: Retry, what: str) -> ActionPlan:
    timeout, given, pin = options.get("timeout"), options.get("retry"), options.get("pin")
    if timeout is not None:
        timeout = seconds(timeout, f"The timeout of {what}", DefinitionError, zero=False)
    return ActionPlan(
        queue=check_name(options.get("queue", "default"), f"The queue of {what}", DefinitionError),
        retry=plan_of(retry if given is None else given),
        timeout=timeout,
        requires=tuple(
            sorted(
                {*check_names(options.get("requires", ()), f"A tag in requires of {what}", DefinitionError)}
            )
        ),
        pin=None if pin is None else check_name(pin, f"The pin of {what}", DefinitionError),
    )


def _refuse_unknown(options: Mapping[str, object], known: Iterable[str], what: str) -> None:
    for option in options:
        if option not in known:
            raise DefinitionError(f"{option!r} is not an option of {what}.{nearest(option, known)}")
