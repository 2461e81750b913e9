"""Refuses a choice that is another spelling of a known one, and so would be counted apart from it."""

import json
import unicodedata
from collections.abc import Iterable
from typing import Any

from orchestrator.errors import InvalidInput
from orchestrator.rules.decisions.basics import shown
from orchestrator.rules.keys import same_value

# Quotes and Markdown's emphasis. Signs are not among them: "C" and "C++" are two choices, as are 1 and -1.
_AROUND = " '\"`*_"
_AFTER = f"{_AROUND}.,;:!"


def lookalike(choice: Any, known: Iterable[Any]) -> Any:
    """The known choice that differs from it only in spelling. None if there is none, or it is known too."""
    folded = _folded(choice)
    alike = [each for each in known if each is not None and _folded(each) == folded]
    return None if any(same_value(each, choice) for each in alike) else next(iter(alike), None)


def check(choice: Any, known: Iterable[Any], what: str, advice: str = "") -> None:
    if (meant := lookalike(choice, known)) is not None:
        raise InvalidInput(
            f"{what} is {shown(choice)}, which is another spelling of {shown(meant)}. "
            f"Give exactly that{advice}."
        )


def _folded(choice: Any) -> str:
    text = choice if isinstance(choice, str) else json.dumps(choice, sort_keys=True, ensure_ascii=False)
    words = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return words.lstrip(_AROUND).rstrip(_AFTER) or words
