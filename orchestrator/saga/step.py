"""This module defines `Step`, and turns the options of steps, compensations and hooks into data to store."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Generic, Literal, NamedTuple, Protocol, Unpack, get_args, overload

from typing_extensions import TypeVar

from orchestrator.durations import seconds
from orchestrator.errors import DefinitionError, did_you_mean
from orchestrator.events.plan import ActionPlan, OnFailure, StepPlan
from orchestrator.limits import MAX_PRIORITY, check_choice, check_int, check_name, check_names
from orchestrator.rules.lanes import StepPart
from orchestrator.saga import circuit_breaker, dramatiq_actors, user_functions
from orchestrator.saga.codec import ANY_JSON, Codec
from orchestrator.saga.function_types import AnyActor, C, Compensation, R, T
from orchestrator.saga.options import ActionOptions, AllStepOptions, CompensationOptions, SharedOptions
from orchestrator.saga.retry import COMPENSATION_RETRY, STEP_RETRY, Retry, plan_of
from orchestrator.saga.user_functions import Function, Preparation

Section = Literal["do", "undo", "breaker"]

T_co = TypeVar("T_co", covariant=True, default=Any)
S_co = TypeVar("S_co", covariant=True)


def step_plan(name: str, after: tuple[str, ...], options: AllStepOptions, *, remote: bool) -> StepPlan:
    """Checks a step's options, and returns the step's definition as data to store."""
    what = f"step {name!r}"
    refuse_unknown(options, [*AllStepOptions.__optional_keys__, "name"], what)
    on_failure = options.get("on_failure", "compensate")
    priority, step_breaker = options.get("priority", 0), options.get("breaker")
    chooses_pin = callable(options.get("pin"))
    return StepPlan(
        name=name,
        after=after,
        priority=check_int(priority, f"The priority of {what}", -MAX_PRIORITY, MAX_PRIORITY, DefinitionError),
        remote=remote,
        on_failure="fallback"
        if callable(on_failure)
        else check_choice(on_failure, f"on_failure of {what}", get_args(OnFailure), DefinitionError),
        do=_action_plan({**options, "pin": None} if chooses_pin else options, STEP_RETRY, what),
        pin=chooses_pin,
        pivot=bool(options.get("pivot")),
        when=options.get("when") is not None,
        each=options.get("each") is not None,
        key=options.get("key") is not None,
        affinity=options.get("affinity") is not None,
        breaker=None if step_breaker is None else circuit_breaker.plan_of(step_breaker),
    )


def with_compensation(step: StepPlan, options: CompensationOptions) -> StepPlan:
    """Checks a compensation's options, and returns the step's definition with the compensation added."""
    what = f"the compensation of step {step.name!r}"
    refuse_unknown(options, CompensationOptions.__optional_keys__, what)
    # A compensation usually calls the same service as its step, so by default it needs the same workers.
    inherited: ActionOptions = {"queue": step.do.queue, "requires": step.do.requires, "pin": step.do.pin}
    undo = _action_plan(inherited | options, COMPENSATION_RETRY, what)
    return step.model_copy(update={"undo": undo, "undo_unfinished": bool(options.get("unfinished", True))})


def own_settings(
    step: str, options: AllStepOptions, undo: ActionOptions
) -> Iterator[tuple[str, Section, str]]:
    """Yields the names of the retry, timeout and circuit breaker settings that a step sets in code.

    A policy file can give the same settings, and its general settings do not override these.
    """
    actions: dict[Section, SharedOptions] = {"do": options, "undo": undo}
    for section, action in actions.items():
        if retry := action.get("retry"):
            yield from ((step, section, key) for key in retry._given)
        if "timeout" in action:
            yield step, section, "timeout"
    if step_breaker := options.get("breaker"):
        yield from ((step, "breaker", key) for key in (*step_breaker._given, "enabled"))


def hook_plan(name: str, options: ActionOptions) -> ActionPlan:
    refuse_unknown(options, ActionOptions.__optional_keys__, name)
    return _action_plan(options, COMPENSATION_RETRY, name)


def _action_plan(options: Mapping[str, Any], retry: Retry, what: str) -> ActionPlan:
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


def refuse_unknown(options: Mapping[str, object], known: Iterable[str], what: str) -> None:
    for option in options:
        if option not in known:
            raise DefinitionError(f"{option!r} is not an option of {what}.{did_you_mean(option, known)}")


class CompensationDecorator(Protocol[S_co]):
    """This protocol tells type checkers what `@step.compensate(...)` returns."""

    @overload
    def __call__(self, fn: AnyActor, /) -> AnyActor: ...
    @overload
    def __call__(
        self: "CompensationDecorator[Step[T | None]]", fn: Callable[[C, T], R], /
    ) -> Compensation[C, R]: ...
    @overload
    def __call__(
        self: "CompensationDecorator[Step[Sequence[T | None] | None]]", fn: Callable[[C, T], R], /
    ) -> Compensation[C, R]: ...


class Step(Generic[T_co]):
    """A `Step` is what `Saga.step` returns. Calling it calls your function directly, as in a unit test.

    `Step[Receipt]` is a step for which `ctx.result` gives a `Receipt`.
    """

    def __init__(
        self, plan: StepPlan, do: Function | None, options: AllStepOptions, changed: Callable[[], None]
    ) -> None:
        self._plan = plan
        self._do = do
        # `after` and `requires` may have been iterators, which the plan has used up.
        self._options = options.copy()
        self._options["requires"] = plan.do.requires
        if options.get("after") is not None:
            self._options["after"] = plan.after
        self._undo: Function | None = None
        self._undo_options: CompensationOptions | None = None
        self._has_own_undo = False
        self._changed = changed
        self._extra_functions = _preparation_and_fallback(plan.name, options)
        if do is not None:
            self.__doc__ = do.call.__doc__
        # Build the codecs now, before a test can freeze `datetime`. If a type is declared further down, or
        # needs an import that could be circular now, this is tried again when the saga is first used.
        with suppress(DefinitionError):
            self._compile(imports=False)

    @property
    def name(self) -> str:
        """The step's name in its saga."""
        return self._plan.name

    def __repr__(self) -> str:
        return f"Step({self.name!r})"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._do is None:
            raise DefinitionError(f"Step {self.name!r} is remote, so it has no function to call.")
        return self._do.call(*args, **kwargs)

    # Whether the result may be None depends on `unfinished`, and `_require_optional_result` checks that. The
    # third form is for a step with `each`, whose compensation gets the result of one item.
    @overload
    def compensate(self, fn: AnyActor, /, **options: Unpack[CompensationOptions]) -> AnyActor: ...
    @overload
    def compensate(
        self: "Step[T | None]", fn: Callable[[C, T], R], /, **options: Unpack[CompensationOptions]
    ) -> Compensation[C, R]: ...
    @overload
    def compensate(
        self: "Step[Sequence[T | None] | None]",
        fn: Callable[[C, T], R],
        /,
        **options: Unpack[CompensationOptions],
    ) -> Compensation[C, R]: ...
    @overload
    def compensate(
        self, /, **options: Unpack[CompensationOptions]
    ) -> "CompensationDecorator[Step[T_co]]": ...
    def compensate(self, fn: Any = None, /, **options: Unpack[CompensationOptions]) -> Any:
        """Declares `fn(ctx, result)` as the step's compensation.

        `result` is None if the step did not finish.
        """
        if fn is None:
            return lambda fn: self.compensate(fn, **options)
        if self._do is None:
            raise DefinitionError(f"Step {self.name!r} is remote. Declare its undo with compensate=True.")
        if self._has_own_undo:
            raise DefinitionError(f"Step {self.name!r} already has a compensation.")
        self._declare_undo(fn, options)
        self._has_own_undo = True
        return fn

    def _declare_undo(self, fn: Any, options: CompensationOptions) -> None:
        call, options = dramatiq_actors.adapt(fn, options)
        self._set_undo(Function(call, ("ctx", "result"), self._undo_name()), options)

    def _require_reusable(self) -> None:
        """Raises if a graph cannot have this step as one of its own."""

    def _inherit_undo(self, original: "Step[Any]") -> None:
        if original._undo_options is not None:
            undo = original._undo and original._undo.known_as(self._undo_name())
            self._set_undo(undo, original._undo_options)

    def _set_undo(self, undo: Function | None, options: CompensationOptions) -> None:
        """Sets the step's compensation.

        The function `undo` is None if an external program executes the step and its compensation.
        """
        plan = with_compensation(self._plan, options)
        if undo is not None:
            _require_optional_result(plan, undo)
        self._plan, self._undo, self._undo_options = plan, undo, options.copy()
        if "requires" in options and plan.undo is not None:
            self._undo_options["requires"] = plan.undo.requires
        self._changed()

    def _undo_name(self) -> str:
        return f"The compensation of step {self.name!r}"

    def _compile(self, *, imports: bool = True) -> "CompiledStep":
        functions = dict(self._extra_functions)
        if self._do is not None:
            functions["item" if self._plan.each else "do"] = self._do
        if self._undo is not None:
            _require_optional_result(self._plan, self._undo)
            functions["undo"] = self._undo
        preparation = functions.get("prepare")
        return CompiledStep(
            self._plan,
            functions,
            ANY_JSON if self._do is None else self._do.codec(imports=imports),
            preparation.item_codec(imports=imports) if isinstance(preparation, Preparation) else ANY_JSON,
        )


class CompiledStep(NamedTuple):
    """This tuple holds one step's stored definition, its functions, and JSON codecs for its values.

    For a fan-out step, `item` is the codec for one item, and `result` is the codec for one item's result.
    """

    plan: StepPlan
    functions: dict[StepPart, Function]
    result: Codec
    item: Codec


def _preparation_and_fallback(name: str, options: AllStepOptions) -> dict[StepPart, Function]:
    functions: dict[StepPart, Function] = {}
    if any(user_functions.is_given(options, part) for part in Preparation.PARTS):
        functions["prepare"] = Preparation(name, options)
    if callable(fallback := options.get("on_failure")):
        functions["fallback"] = Function(fallback, ("ctx", "error"), f"The fallback of step {name!r}")
    return functions


def _require_optional_result(plan: StepPlan, undo: Function) -> None:
    if plan.undo_unfinished and not user_functions.allows_none(undo.last_parameter()):
        raise DefinitionError(
            f"{undo.what} is annotated as always getting a result, but a step that failed halfway is "
            "undone too, with None. Either add `| None` to the annotation and handle that case, or write "
            "compensate(unfinished=False) to undo only a step that gave a result."
        )


def name_of(step: Step[Any] | str) -> str:
    return step.name if isinstance(step, Step) else step
