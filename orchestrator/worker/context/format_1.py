"""Finds the writes that format 1 stored for a step, under names that later formats do not give."""

from collections.abc import Collection, Container, Mapping

from orchestrator.rules.state import Memo


def is_write(memo: Memo | None) -> bool:
    """Of what is stored under the name of a write to facts. A later format marks it as one."""
    return memo is not None and (memo.kind, memo.effect, type(memo.value)) == ("checkpoint", "value", dict)


def puts_in(memos: Mapping[str, Memo]) -> list[str]:
    return [name for name, memo in memos.items() if name.startswith("put ") and is_write(memo)]


def put_before_a_wait(
    memos: Mapping[str, Memo], puts: Container[str], keys: Collection[str], passed: Container[str]
) -> str | None:
    """Format 1 named a put by all that it said, and stored no reads, so this pass may say it otherwise.

    But a put that comes before a wait which is over, and which this pass has not `passed`, has been made.
    """
    found = None
    for name, memo in memos.items():
        if found is None and name in puts and memo.value.keys() == set(keys):
            found = name
        elif found is not None and memo.outcome and name not in passed:
            return found
    return None
