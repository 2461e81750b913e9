"""The parameters and the parts of bodies that several routes have."""

import re
from typing import Annotated, Any
from urllib.parse import quote, unquote

from fastapi import Depends, Header, Path, Query
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from orchestrator import durations
from orchestrator.http.problems import HttpError
from orchestrator.limits import MAX_COUNT, MAX_WAIT_S

MAX_LIMIT = 1_000
_MAX_FIELDS = 100
# Clients take `.` and `..` out of a path, even when they are encoded. No id has a NUL.
_DOTS = {".%00": ".", "..%00": ".."}
_TAG = re.compile(r'\s*(?:W/)?"?([0-9]{1,10})"?\s*')


def encoded(name: str) -> str:
    return quote(name, safe="") + ("%00" if name in _DOTS.values() else "")


def decoded(text: str) -> str:
    return _DOTS.get(text) or unquote(text, errors="surrogateescape")


Name = Annotated[str, Path(description="Any text, percent-encoded."), AfterValidator(decoded)]
Limit = Annotated[int, Query(ge=1, le=MAX_LIMIT)]
After = Annotated[str | None, Query(description="The last id or key of the page before.")]
AfterNumber = Annotated[int, Query(ge=0, le=MAX_COUNT, description="The last version of the page before.")]
Labels = Annotated[list[str] | None, Query(description="NAME=VALUE. May be repeated.")]
Time = Annotated[str | None, Query(description="An age such as 2h, or a time with its zone.")]
At = Annotated[str | None, Query(description="A version, or a time with its zone. Default: now.")]
Wait = Annotated[
    str, Query(description=f"How long to wait: seconds, or such as 30s. At most {MAX_WAIT_S} seconds.")
]
Lenient = Annotated[
    bool, Query(description="Let If-Match pass if only tasks have moved since, and no person has acted.")
]
Duration = Annotated[float | str, Field(description="Seconds, or such as 500ms, 30s, 5m, 2h or 7d.")]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_many_fields(cls, given: Any) -> Any:
        if isinstance(given, dict) and len(given) > _MAX_FIELDS:
            raise ValueError(f"it has {len(given):,} fields, and takes only {', '.join(cls.model_fields)}")
        return given

    def keywords(self, *durations: str) -> dict[str, Any]:
        """The fields that were given, with those that are durations in seconds."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return given | {name: seconds(given[name], name) for name in durations if given.get(name) is not None}


def seconds(given: float | str, what: str) -> float:
    return durations.parse(given, what) if isinstance(given, str) else durations.seconds(given, what)


def waiting(given: float | str) -> float:
    if (wait_s := seconds(given, "wait")) > MAX_WAIT_S:
        raise HttpError(
            422, "invalid_input", f"wait is {wait_s:g} seconds; the limit is {MAX_WAIT_S}. Ask again instead."
        )
    return wait_s


def version_in(tag: str) -> int | None:
    match = _TAG.fullmatch(tag)
    return int(match[1]) if match and int(match[1]) <= MAX_COUNT else None


async def _expected(
    if_match: Annotated[str | None, Header(description='The ETag that was read, such as "7".')] = None,
) -> int | None:
    if if_match is None or if_match.strip() == "*":
        return None
    if (version := version_in(if_match)) is None:
        raise HttpError(
            400,
            "invalid_input",
            f'If-Match must be one ETag that was read, such as "7", not {if_match[:100]!r}.',
        )
    return version


Expected = Annotated[int | None, Depends(_expected)]
