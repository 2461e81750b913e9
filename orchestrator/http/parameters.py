"""This module defines the parameters and the body fields that several routes share."""

import re
from typing import Annotated, Any
from urllib.parse import quote, unquote

from fastapi import Depends, Header, Path, Query
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from orchestrator import durations
from orchestrator.http.error_responses import HttpError
from orchestrator.limits import MAX_COUNT, MAX_WAIT_S

MAX_LIMIT = 1_000
_MAX_FIELDS = 100
# Clients remove `.` and `..` from a path, even encoded ones. So these ids get a NUL, which no real id has.
_ESCAPED_DOTS = {".%00": ".", "..%00": ".."}
_ETAG = re.compile(r'\s*(?:W/)?"?([0-9]{1,10})"?\s*')


def encode_segment(name: str) -> str:
    """Returns an id or a key as one segment of a URL's path."""
    return quote(name, safe="") + ("%00" if name in _ESCAPED_DOTS.values() else "")


def decode_segment(text: str) -> str:
    """Returns the id or key that a segment of a URL's path stands for."""
    return _ESCAPED_DOTS.get(text) or unquote(text, errors="surrogateescape")


PathName = Annotated[str, Path(description="Any text, percent-encoded."), AfterValidator(decode_segment)]
Limit = Annotated[int, Query(ge=1, le=MAX_LIMIT)]
After = Annotated[str | None, Query(description="The last id or key of the previous page.")]
AfterVersion = Annotated[int, Query(ge=0, le=MAX_COUNT, description="The last version of the previous page.")]
Labels = Annotated[
    list[str] | None, Query(description="A label, as NAME=VALUE. Repeat it to require several.")
]
Time = Annotated[str | None, Query(description="An age such as 2h, or a time with a time zone.")]
At = Annotated[str | None, Query(description="A version, or a time with a time zone. The default is now.")]
Wait = Annotated[
    str, Query(description=f"How long to wait, in seconds or as in 30s. The limit is {MAX_WAIT_S} seconds.")
]
DespiteProgress = Annotated[
    bool,
    Query(description="Accept an outdated version if the only changes since then are the progress of tasks."),
]
Duration = Annotated[
    float | str, Field(description="A number of seconds, or a duration such as 500ms, 30s, 5m, 2h or 7d.")
]


class RequestBody(BaseModel):
    """A request body is a JSON object that has no unknown fields, and whose values are not coerced."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_many_fields(cls, given: Any) -> Any:
        if isinstance(given, dict) and len(given) > _MAX_FIELDS:
            raise ValueError(f"it has {len(given):,} fields, and takes only {', '.join(cls.model_fields)}")
        return given

    def keywords(self, *duration_fields: str) -> dict[str, Any]:
        """Returns the fields that the client has sent, with `duration_fields` converted to seconds."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        return given | {
            name: to_seconds(given[name], name) for name in duration_fields if given.get(name) is not None
        }


def to_seconds(given: float | str, what: str) -> float:
    """Returns a `Duration` in seconds. `what` names the value in an error."""
    return durations.parse(given, what) if isinstance(given, str) else durations.seconds(given, what)


def wait_seconds(given: float | str) -> float:
    """Returns the length of a long poll in seconds, and rejects one that is over the limit."""
    if (wait_s := to_seconds(given, "wait")) > MAX_WAIT_S:
        raise HttpError(
            422, "invalid_input", f"wait is {wait_s:g} seconds; the limit is {MAX_WAIT_S}. Ask again instead."
        )
    return wait_s


def version_in_etag(tag: str) -> int | None:
    """Returns the version in an entity tag such as `"7"`, or None if the tag is not a version."""
    match = _ETAG.fullmatch(tag)
    return int(match[1]) if match and int(match[1]) <= MAX_COUNT else None


async def _expected_version(
    if_match: Annotated[
        str | None, Header(description='Act only if the ETag is still this, such as "7".')
    ] = None,
) -> int | None:
    if if_match is None or if_match.strip() == "*":
        return None
    if (version := version_in_etag(if_match)) is None:
        raise HttpError(
            400,
            "invalid_input",
            f'If-Match must be one ETag that was read, such as "7", not {if_match[:100]!r}.',
        )
    return version


ExpectedVersion = Annotated[int | None, Depends(_expected_version)]
