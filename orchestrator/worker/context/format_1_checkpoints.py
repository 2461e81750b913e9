"""This module recognises a step's writes of shared facts that an old release stored, in event format 1.

That format gave the writes other names. A run that began under it may still be waiting, and must not repeat
those writes when it resumes.
"""

from collections.abc import Collection, Container, Mapping

from orchestrator.rules.state import RecordedCall


def is_write(stored: RecordedCall | None) -> bool:
    """Returns whether a stored write of shared facts (versioned values) is in the old event format 1.

    The caller must already know from the call's name that it is such a write. Format 1 stored a write as an
    ordinary checkpoint. Later formats give it the effect "write".
    """
    return stored is not None and (stored.kind, stored.effect, type(stored.value)) == (
        "checkpoint",
        "value",
        dict,
    )


def puts_in(stored_calls: Mapping[str, RecordedCall]) -> list[str]:
    """Returns the names of the step's `facts.put` calls that are stored in the old event format 1."""
    return [name for name, stored in stored_calls.items() if name.startswith("put ") and is_write(stored)]


def put_before_a_wait(
    stored_calls: Mapping[str, RecordedCall],
    puts: Container[str],
    keys: Collection[str],
    passed: Container[str],
) -> str | None:
    """Finds the stored `facts.put` call, in the old event format 1, that a rerun step is now repeating.

    Format 1 named a put by its values and did not store the step's reads, so a rerun may compute other
    values, and so another name. This returns the first of `puts` that wrote the same `keys`, provided that it
    precedes a finished wait which the rerun has yet to reach. `passed` has the names of the calls that it has
    reached.
    """
    found = None
    for name, stored in stored_calls.items():
        if found is None and name in puts and stored.value.keys() == set(keys):
            found = name
        elif found is not None and stored.outcome and name not in passed:
            return found
    return None
