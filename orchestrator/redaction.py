"""This module removes secrets from a text, and shortens the text, in bounded time.

It applies users' `redact` functions first, and then the built-in rules of `credential_masking.py`.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile
from weakref import WeakKeyDictionary

from orchestrator.credential_masking import without_credentials

Redact = Callable[[str], str]

WITHHELD = "(withheld, because redact= "
# If a text is longer than this, only its two ends are searched and kept.
MAX_READ_CHARS = 128 * 1024
_END_CHARS = MAX_READ_CHARS // 2
# A secret of up to this length is still found when it crosses the edge of a searched end.
_MARGIN_CHARS = 16 * 1024
_NOTE_CHARS = 40

_registered: WeakKeyDictionary[object, Redact] = WeakKeyDictionary()


def register(owner: object, function: Redact) -> None:
    """Registers a user's function that removes secrets from text, until `owner` is garbage collected."""
    _registered[owner] = function


def registered() -> list[Redact]:
    """Returns the functions that users gave as `redact=` to remove secrets, for all apps in this process."""
    alive = [_registered.get(owner) for each in _registered.keyrefs() if (owner := each()) is not None]
    return list({id(each): each for each in alive if each is not None}.values())


def masked(text: str, functions: Sequence[Redact], limit: int, *, is_own: bool = False) -> str:
    """Returns the text without its secrets. A text too long to scan in full is also cut to about `limit`.

    A cut normally drops the rest of the line that it splits, which may hold part of a secret. `is_own` keeps
    that rest. It is for this package's own messages, which may quote a very long name and then say what is
    wrong with it.
    """
    if len(text) <= MAX_READ_CHARS:
        return _masked(text, functions)
    half = (limit - _NOTE_CHARS) // 2
    # A secret that is cut in two would not be found. So search up to two different points, and keep only what
    # both results agree on.
    starts = [_masked(text[:end], functions)[:half] for end in (_END_CHARS, _END_CHARS - _MARGIN_CHARS)]
    head = "".join(one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*starts, strict=False)))
    tail = _masked(text[-_END_CHARS:], functions)[_MARGIN_CHARS:]
    # The tail may begin inside a long secret whose name was cut off. Drop the rest of that line.
    tail = (tail if is_own else tail.partition("\n")[2])[-half:]
    return _joined(head, len(text) - len(head) - len(tail), tail)


def cut(text: str, limit: int) -> str:
    """Replaces the middle of a text that is over the limit with a note of how much was cut."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return _joined(text[:half], len(text) - 2 * half, text[-half:])


def _joined(head: str, missing: int, tail: str) -> str:
    return f"{head} [{missing:,} characters cut] {tail}"


def _masked(text: str, functions: Sequence[Redact]) -> str:
    """Removes secrets from a text with users' redaction functions, and then with the built-in rules.

    If a user's function fails, the whole text is withheld, and so is the function's error, which may quote
    the text.
    """
    for function in functions:
        try:
            text = function(text)
        except BaseException as error:
            return f"{WITHHELD}raised {type(error).__name__})"
        if not isinstance(text, str):
            return f"{WITHHELD}returned {type(text).__name__}, and not text)"
    return without_credentials(text)
