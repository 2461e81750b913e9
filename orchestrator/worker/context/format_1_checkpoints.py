"""This module finds the fact writes that a step stored in event format 1, which named them differently.

A run that began under format 1 may still be waiting, and must not repeat those writes when it resumes.
"""

from collections.abc import Collection, Container, Mapping

from orchestrator.rules.state import RecordedCall


def is_write(stored: RecordedCall | None) -> bool:
    """Returns whether format 1 stored this call, given that its name is that of a fact write.

    Format 1 stored a write as an ordinary checkpoint. Later formats give it the effect "write".
    """
    return stored is not None and (stored.kind, stored.effect, type(stored.value)) == (
        "checkpoint",
        "value",
        dict,
    )


def puts_in(stored_calls: Mapping[str, RecordedCall]) -> list[str]:
    """Returns the names of the `facts.put` calls that format 1 stored."""
    return [name for name, stored in stored_calls.items() if name.startswith("put ") and is_write(stored)]


def put_before_a_wait(
    stored_calls: Mapping[str, RecordedCall],
    puts: Container[str],
    keys: Collection[str],
    passed: Container[str],
) -> str | None:
    """Returns the name of the first of `puts` that wrote `keys`, if a finished wait was stored after it.

    Format 1 named a put by its values and stored no reads, so this pass may compute other values for the same
    put. It is still the same put if it precedes a finished wait that this pass has not yet `passed`.
    """
    found = None
    for name, stored in stored_calls.items():
        if found is None and name in puts and stored.value.keys() == set(keys):
            found = name
        elif found is not None and stored.outcome and name not in passed:
            return found
    return None
