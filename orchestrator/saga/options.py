"""The keywords of a step and of a compensation, checked and turned into parts of a plan."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, get_args

from orchestrator.durations import Duration, seconds
from orchestrator.errors import DefinitionError, nearest
from orchestrator.events.plan import ActionPlan, OnFailure, StepPlan
from orchestrator.limits import MAX_PRIORITY, check_int, check_name
from orchestrator.saga.retry import COMPENSATION_RETRY, STEP_RETRY, Retry, plan_of

if TYPE_CHECKING:
    from orchestrator.saga.step import Step


class ActionOptions(TypedDict, total=False):
    queue: str
    retry: Retry | None
    timeout: Duration | None


class StepOptions(ActionOptions, total=False):
    after: "Step[Any] | str | Iterable[Step[Any] | str] | None"
    priority: int
    on_failure: OnFailure


class CompensationOptions(ActionOptions, total=False):
    unfinished: bool


def step_plan(name: str, after: tuple[str, ...], options: StepOptions, *, remote: bool) -> StepPlan:
    what = f"step {name!r}"
    _refuse_unknown(options, [*StepOptions.__optional_keys__, "name"], what)
    on_failure = options.get("on_failure", "compensate")
    if on_failure not in get_args(OnFailure):
        raise DefinitionError(
            f"on_failure of {what} must be 'compensate', 'skip' or 'escalate', not {on_failure!r}."
            + nearest(on_failure, get_args(OnFailure))
        )
    priority = options.get("priority", 0)
    return StepPlan(
        name=name,
        after=after,
        priority=check_int(priority, f"The priority of {what}", -MAX_PRIORITY, MAX_PRIORITY, DefinitionError),
        remote=remote,
        on_failure=on_failure,
        do=_action_plan(options, "default", STEP_RETRY, what),
    )


def with_compensation(step: StepPlan, options: CompensationOptions) -> StepPlan:
    what = f"the compensation of step {step.name!r}"
    _refuse_unknown(options, CompensationOptions.__optional_keys__, what)
    undo = _action_plan(options, step.do.queue, COMPENSATION_RETRY, what)
    return step.model_copy(update={"undo": undo, "undo_unfinished": bool(options.get("unfinished", True))})


def _action_plan(options: ActionOptions, queue: str, retry: Retry, what: str) -> ActionPlan:
    timeout, given = options.get("timeout"), options.get("retry")
    if timeout is not None:
        timeout = seconds(timeout, f"The timeout of {what}", DefinitionError, zero=False)
    return ActionPlan(
        queue=check_name(options.get("queue", queue), f"The queue of {what}", DefinitionError),
        retry=plan_of(retry if given is None else given),
        timeout=timeout,
    )


def _refuse_unknown(options: Mapping[str, object], known: Iterable[str], what: str) -> None:
    for option in options:
        if option not in known:
            raise DefinitionError(f"{option!r} is not an option of {what}.{nearest(option, known)}")
