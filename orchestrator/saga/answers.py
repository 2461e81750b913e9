"""This module describes the type of a question's answer, and checks an answer against that description.

The description is a JSON Schema, so any process can check an answer without the asker's code. A process that
has the answer's class runs its validators too.
"""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any
from uuid import UUID
from weakref import WeakValueDictionary

from pydantic import TypeAdapter
from pydantic_core import SchemaError as PatternError
from pydantic_core import SchemaValidator, core_schema

from orchestrator.errors import InvalidInput, LimitExceeded, short_repr
from orchestrator.events.types import AskedQuestion
from orchestrator.limits import MAX_PARTIES, MAX_QUESTION_CHARS, check_count, check_names, check_text
from orchestrator.saga.codec import Codec, codec_of, encode_plain_json

if TYPE_CHECKING:
    from jsonschema import FormatChecker

_MAX_PROBLEMS = 5
_FORMATS = {"date-time": datetime, "date": date, "time": time, "duration": timedelta, "uuid": UUID}
# The classes that this process has asked for, by `answer_class`. Some of them belong to no module.
_asked_for: WeakValueDictionary[str, type] = WeakValueDictionary()


def question_of(text: object, subject: Any, approvers: Iterable[str] | None, max_bytes: int) -> AskedQuestion:
    """Checks the parts of a question, and returns it with a schema that any answer fits."""
    if isinstance(text, str) and len(text) > MAX_QUESTION_CHARS:
        raise LimitExceeded(
            f"A question has {len(text):,} characters; the limit is {MAX_QUESTION_CHARS:,}. Put the details "
            "in subject=."
        )
    if not (text := check_text(text, "A question")).strip():
        raise InvalidInput("A question must not be empty.")
    names = None if approvers is None else sorted(set(check_names(approvers, "An approver's name")))
    if names == []:
        raise InvalidInput("approvers is empty, so nobody could answer. Leave it out to let anyone answer.")
    check_count(len(names or ()), MAX_PARTIES, "approvers")
    stored = encode_plain_json(subject, "The subject of a question", max_bytes)
    return AskedQuestion(text=text, subject=stored, answer_schema={}, approvers=names)


def with_type(question: AskedQuestion, codec: Codec) -> AskedQuestion:
    """Returns the question with the description of its answer's Python type."""
    kind, name = codec.annotation, None
    if codec.declares_class:
        _asked_for[name := f"{kind.__module__}:{kind.__qualname__}"] = kind
    return question.model_copy(update={"answer_schema": _schema_of(codec), "answer_class": name})


def _schema_of(codec: Codec) -> dict[str, Any]:
    """Returns a type's schema, which refuses a field that the type would drop, such as a misspelt one."""
    schema = codec.json_schema(by_alias=False)
    for part in (schema, *schema.get("$defs", {}).values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    return schema


def with_schema(question: AskedQuestion, schema: Any, max_bytes: int) -> AskedQuestion:
    """Returns the question with a JSON Schema that an external agent has given, after checking that."""
    # This library is slow to import, and only questions need it.
    from jsonschema import Draft202012Validator, SchemaError

    if not isinstance(stored := encode_plain_json(schema, "The answer's schema", max_bytes), dict):
        raise InvalidInput(
            f'The answer\'s schema must be like {{"type": "boolean"}}, not {short_repr(schema)}.'
        )
    try:
        Draft202012Validator.check_schema(stored)
    except SchemaError as error:
        raise InvalidInput(f"The answer's schema is not a valid JSON Schema: {error.message}.") from None
    _refuse_slow_patterns(stored)
    stored.pop("$schema", None)
    return question.model_copy(update={"answer_schema": stored})


def check_answer(question: AskedQuestion, value: Any, what: str) -> None:
    """Raises `InvalidInput` unless an answer, as plain JSON, has the type that the question asks for."""
    from jsonschema import Draft202012Validator, validators
    from jsonschema.exceptions import best_match
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    validator_class = validators.extend(Draft202012Validator, {"pattern": _check_pattern})  # type: ignore[no-untyped-call]
    # With an empty registry, a reference to another document is never fetched.
    validator = validator_class(question.answer_schema, format_checker=_formats(), registry=Registry())
    problems = []
    try:
        # pydantic accepts some patterns of keys that `re` does not. The step itself checks those.
        with suppress(re.error):
            for error in islice(validator.iter_errors(value), _MAX_PROBLEMS):
                best = best_match([error]) or error
                place = ".".join(map(str, best.absolute_path))
                problems.append(f"{place}: {best.message}" if place else best.message)
    except (Unresolvable, RecursionError):
        raise InvalidInput(f"{what} cannot be checked, since a $ref in its schema leads nowhere.") from None
    except OverflowError:
        problems.append("a number is too large")
    if problems:
        raise InvalidInput(f"{what} does not fit its type: {'; '.join(problems)}. The question stays open.")
    if (kind := _class_of(question)) is not None:
        codec = codec_of(kind, what)
        if _schema_of(codec) == question.answer_schema:
            codec.decode_foreign(value, what)


def _check_pattern(_: object, pattern: str, value: object, __: object) -> Iterator[Exception]:
    """Checks text against a schema's `pattern` with pydantic's engine, which takes linear time."""
    from jsonschema import ValidationError

    # A Python type can have a pattern that only `re` knows. The step itself checks that.
    if isinstance(value, str) and (matcher := _matcher(pattern)) and not matcher.isinstance_python(value):
        yield ValidationError(f"{short_repr(value)} does not match {pattern!r}")


def _matcher(pattern: str) -> SchemaValidator | None:
    with suppress(PatternError):
        return SchemaValidator(core_schema.str_schema(pattern=pattern))
    return None


def _refuse_slow_patterns(schema: Any) -> None:
    """Refuses the parts of an external agent's schema that could take exponential time to match."""
    pending = [schema]
    for part in pending:
        if isinstance(part, dict):
            pattern = part.get("pattern")
            is_slow = isinstance(pattern, str) and _matcher(pattern) is None
            # A part that names its own `$schema` would be checked by the library's own `pattern`.
            if is_slow or "patternProperties" in part or ("$schema" in part and part is not schema):
                raise InvalidInput(
                    "The answer's schema may not have patternProperties, an inner $schema, or a pattern that "
                    "looks ahead, looks behind or refers to a group."
                )
        pending += part.values() if isinstance(part, dict) else part if isinstance(part, list) else ()


def _class_of(question: AskedQuestion) -> type | None:
    """Returns the class of a question's answer if this process has it. It imports nothing."""
    module, _, name = (question.answer_class or "").partition(":")
    found = _asked_for.get(question.answer_class or "") or getattr(
        sys.modules.get(module), "__dict__", {}
    ).get(name)
    return found if isinstance(found, type) else None


@cache
def _formats() -> "FormatChecker":
    from jsonschema import FormatChecker

    checker = FormatChecker(formats=())
    for name, kind in _FORMATS.items():
        checker.checks(name, ValueError)(partial(_has_format, TypeAdapter(kind)))
    return checker


def _has_format(adapter: TypeAdapter[Any], value: object) -> bool:
    return not isinstance(value, str) or adapter.validate_python(value) is not None
