"""This module validates a policy file, which configures retries, timeouts and circuit breakers.

pydantic models list the settings. No two settings share a name, so the headings `retry_policy` and
`circuit_breaker` need not enclose their settings. A pasted file that has lost its indentation therefore still
means the same.
"""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeAlias, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    InstanceOf,
    ValidationInfo,
    field_validator,
    model_validator,
)

from orchestrator import durations
from orchestrator.errors import InvalidInput, did_you_mean
from orchestrator.events.plan import BackoffKind, Plan, RetryPlan, WhenOpen
from orchestrator.limits import MAX_COUNT, check_choice, check_int, check_name
from orchestrator.saga.policy_parser import PolicyEntry, from_file, from_mapping
from orchestrator.saga.policy_precedence import Policies, PolicyScope

Source: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]

# These fields may also be written with the suffix `_ms`, and a number of milliseconds.
_DURATIONS = "initial_delay", "max_delay", "timeout", "run_timeout", "recovery_timeout"
# These fields have other settings under them, and no value of their own.
_SECTIONS = "circuit_breaker", "compensation", "sagas", "steps"

_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _count(text: str, info: ValidationInfo) -> int:
    return check_int(
        int(text) if text.isdecimal() and len(text) < 20 else text, str(info.field_name), 1, MAX_COUNT
    )


def _flag(text: str, info: ValidationInfo) -> bool:
    word = text.lower()
    return _FLAGS[word if word in _FLAGS else check_choice(text, str(info.field_name), ("true", "false"))]


def _one_of(choices: Any) -> BeforeValidator:
    """Returns a validator for a `Literal` type that ignores case, and suggests the nearest choice."""
    return BeforeValidator(lambda text, info: check_choice(text.lower(), info.field_name, get_args(choices)))


# pydantic's own conversions would also accept `1_0` as a number, and `t` as a flag.
_Count = Annotated[int, BeforeValidator(_count)]
_Flag = Annotated[bool, BeforeValidator(_flag)]


class _SettingsModel(BaseModel):
    """This base model validates entries of a policy file, and names the line in an error."""

    # Most programs have no policy file, so the validators are built only when they are needed.
    model_config = ConfigDict(defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _assign_to_fields(cls, entries: list[PolicyEntry]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for entry in _without_retry_headings(entries):
            name = _field_name(entry)
            if "circuit_breaker" in cls.model_fields and _is_for_breaker(name, "circuit_breaker" in fields):
                fields.setdefault("circuit_breaker", []).extend(_breaker_entries(entry))
            elif name not in cls.model_fields:
                raise entry.refusal(f"{entry.key!r} is not a key that can stand here.{cls._hint(entry.key)}")
            elif name in fields:
                raise entry.refusal(f"{entry.key} is set twice.")
            elif name in ("sagas", "steps"):
                fields[name] = {named: _section(named) for named in _distinct(_section(entry))}
            else:
                fields[name] = _section(entry) if name == "compensation" else entry
        return fields

    @field_validator("*", mode="wrap")
    @classmethod
    def _validate_entry(cls, entry: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
        if info.field_name in _SECTIONS:
            return validate(entry)
        if not isinstance(entry.value, str):
            raise entry.refusal(f"{entry.key} needs one value.")
        text = entry.value.strip()
        try:
            value = validate(_seconds(text, entry.key) if info.field_name in _DURATIONS else text)
        except InvalidInput as error:
            raise entry.refusal(str(error)) from None
        if info.field_name == "max_delay" and info.data["initial_delay"] > value:
            raise entry.refusal("initial_delay is longer than max_delay.")
        return value

    @classmethod
    def _hint(cls, key: str) -> str:
        keys = [*cls.model_fields, "retry_policy"]
        if "circuit_breaker" in keys:
            keys += "failure_threshold", "recovery_timeout", "when_open"
        in_milliseconds = [f"{each}_ms" for each in keys if each in _DURATIONS]
        return did_you_mean(key, [*keys, *in_milliseconds]) or f" Those are: {', '.join(keys)}."


# In these models, only the fields that the file sets are used. The defaults merely make the others optional.
class _BreakerSettings(_SettingsModel):
    """This pydantic model defines the circuit breaker settings that a policy file may contain."""

    name: Annotated[str, AfterValidator(lambda name: check_name(name, "name"))] = ""
    enabled: _Flag = True
    failure_threshold: _Count = 1
    recovery_timeout: float = 1
    when_open: Annotated[WhenOpen, _one_of(WhenOpen)] = "fail"


class _ActionSettings(_SettingsModel):
    """This model lists a policy file's retry and timeout keys, which both steps and compensations have."""

    max_attempts: _Count = 1
    backoff: Annotated[BackoffKind, _one_of(BackoffKind)] = "exponential"
    initial_delay: float = 0
    max_delay: float = math.inf
    jitter: _Flag = True
    timeout: float | None = None

    def sections(self, prefix: str = "") -> dict[str, dict[str, Any]]:
        """Returns the policy file's settings in two groups: "retry", and "action" for the timeout.

        `prefix` is put before each group's name.
        """
        sections = {"retry": list(RetryPlan.model_fields), "action": ["timeout"]}
        return {
            prefix + section: {name: getattr(self, name) for name in names if name in self.model_fields_set}
            for section, names in sections.items()
        }


class _StepSettings(_ActionSettings):
    """This pydantic model defines the settings that a policy file may have under a step's name."""

    circuit_breaker: _BreakerSettings | None = None
    compensation: _ActionSettings | None = None

    def scope(self) -> PolicyScope:
        settings = self.sections() | (self.compensation.sections("undo_") if self.compensation else {})
        if self.circuit_breaker is not None:
            settings["breaker"] = self.circuit_breaker.model_dump(exclude_unset=True)
        return PolicyScope(settings)


class _RunSettings(_StepSettings):
    """This model adds `run_timeout`, which is not allowed under a step's name in a policy file."""

    run_timeout: float | None = None

    def scope(self) -> PolicyScope:
        scope = super().scope()
        if "run_timeout" in self.model_fields_set:
            scope.settings["run"] = {"timeout": self.run_timeout}
        return scope


class _SagaSettings(_RunSettings):
    """This pydantic model defines the settings that a policy file may have under a saga's name."""

    steps: dict[InstanceOf[PolicyEntry], _StepSettings] = Field(default_factory=dict)


class _PolicyFile(_RunSettings):
    """This pydantic model defines the top level of a policy file, whose settings apply to every step."""

    sagas: dict[InstanceOf[PolicyEntry], _SagaSettings] = Field(default_factory=dict)


def read_policies(source: Source, plans: Sequence[Plan]) -> Policies:
    """Reads retry, timeout and circuit breaker settings from a policy file or a mapping.

    The sagas and steps that it names must be among the saga definitions `plans`, unless `plans` is empty.
    """
    if isinstance(source, Mapping):
        entries = from_mapping(source)
    elif isinstance(source, str | os.PathLike):
        entries = from_file(os.fspath(source))
    else:
        raise InvalidInput(f"policies must be a file's path or a mapping, not {type(source).__name__}.")
    known_steps: dict[str, set[str]] = {}
    for plan in plans:
        known_steps.setdefault(plan.saga, set()).update(step.name for step in plan.steps)
    file = _PolicyFile.model_validate(entries)
    top = file.scope()
    for saga, saga_settings in file.sagas.items():
        _check_known(saga, "saga", set(known_steps))
        top.within[saga.key] = saga_scope = saga_settings.scope()
        for step, step_settings in saga_settings.steps.items():
            _check_known(step, f"step of saga {saga.key!r}", known_steps.get(saga.key, set()))
            saga_scope.within[step.key] = step_settings.scope()
    return Policies(top)


def _field_name(entry: PolicyEntry) -> str:
    name = entry.key.removesuffix("_ms")
    return name if name in _DURATIONS else entry.key


def _seconds(text: str, key: str) -> float | None:
    if text.lower() == "none" and key.removesuffix("_ms") in ("timeout", "run_timeout"):
        return None
    is_milliseconds = key.endswith("_ms") and not text[-1:].isalpha()
    seconds = durations.parse(text, key) / (1000 if is_milliseconds else 1)
    # A delay may be 0, but a timeout may not.
    return durations.seconds(seconds, key, zero="delay" in key)


def _is_for_breaker(name: str, has_breaker: bool) -> bool:
    # A `name` or `enabled` alone is more likely a mistake than a request for a circuit breaker.
    if name in ("name", "enabled"):
        return has_breaker
    return name == "circuit_breaker" or name in _BreakerSettings.model_fields


def _breaker_entries(entry: PolicyEntry) -> list[PolicyEntry]:
    return _under_heading(entry) if entry.key == "circuit_breaker" else [entry]


def _without_retry_headings(entries: list[PolicyEntry]) -> Iterator[PolicyEntry]:
    """Yields a policy file's entries, with each `retry_policy` heading replaced by the entries under it."""
    for entry in _distinct(entries):
        yield from _without_retry_headings(_under_heading(entry)) if entry.key == "retry_policy" else [entry]


def _under_heading(entry: PolicyEntry) -> list[PolicyEntry]:
    if isinstance(entry.value, str):
        raise entry.refusal(f"{entry.key} is a heading, so its settings go on the lines below it.")
    return entry.value or []


def _section(entry: PolicyEntry) -> list[PolicyEntry]:
    if not isinstance(entry.value, list):
        raise entry.refusal(f"{entry.key!r} needs settings under it, indented further than it is.")
    return entry.value


def _distinct(entries: list[PolicyEntry]) -> Iterator[PolicyEntry]:
    seen = set()
    for entry in entries:
        if entry.key in seen:
            raise entry.refusal(f"{entry.key!r} appears twice.")
        seen.add(entry.key)
        yield entry


def _check_known(entry: PolicyEntry, what: str, known: set[str]) -> None:
    if known and entry.key not in known:
        hint = did_you_mean(entry.key, known) or f" There are: {', '.join(sorted(known)[:20])}."
        raise entry.refusal(f"there is no {what} named {entry.key!r}.{hint}")
