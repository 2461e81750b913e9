"""Applies users' `redact` functions and the built-in rules to a text, and cuts it, in bounded time."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from weakref import WeakKeyDictionary

from orchestrator.credentials import without_credentials

Redact = Callable[[str], str]

WITHHELD = "(withheld, because redact= "
# Of a longer text, only the two ends are read.
MAX_READ_CHARS = 128 * 1024
_END_CHARS = MAX_READ_CHARS // 2
# A secret of up to this length is recognised even if it lies across the edge of what is read.
_MARGIN_CHARS = 16 * 1024
_NOTE_CHARS = 40

_registered: WeakKeyDictionary[object, Redact] = WeakKeyDictionary()


def register(owner: object, function: Redact) -> None:
    """Adds a function to `registered` for as long as its owner lives."""
    _registered[owner] = function


def registered() -> list[Redact]:
    """Returns the `redact` of every application in this process."""
    alive = [_registered.get(owner) for each in _registered.keyrefs() if (owner := each()) is not None]
    return list({id(each): each for each in alive if each is not None}.values())


def masked(text: str, functions: Sequence[Redact], limit: int, *, is_own: bool = False) -> str:
    """Returns the text without its secrets. One that is too long to read is also cut, to about `limit`.

    A message of our own keeps the end of its last line, where it says what is wrong with a long name.
    """
    if len(text) <= MAX_READ_CHARS:
        return _masked(text, functions)
    half = (limit - _NOTE_CHARS) // 2
    # Half of a secret is not recognised, so keep only what is the same wherever the reading stops.
    starts = [_masked(text[:end], functions)[:half] for end in (_END_CHARS, _END_CHARS - _MARGIN_CHARS)]
    head = "".join(one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*starts, strict=False)))
    tail = _masked(text[-_END_CHARS:], functions)[_MARGIN_CHARS:]
    # A library may quote a value of any length, whose name has not been read, but it ends with its line.
    tail = (tail if is_own else tail.partition("\n")[2])[-half:]
    return _joined(head, len(text) - len(head) - len(tail), tail)


def cut(text: str, limit: int) -> str:
    """Returns a text that is over the limit without its middle."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return _joined(text[:half], len(text) - 2 * half, text[-half:])


def _joined(head: str, missing: int, tail: str) -> str:
    return f"{head} [{missing:,} characters cut] {tail}"


def _masked(text: str, functions: Sequence[Redact]) -> str:
    """Withholds the whole text if a user's function fails. Its error may quote the text too."""
    for function in functions:
        try:
            text = function(text)
        except BaseException as error:
            return f"{WITHHELD}raised {type(error).__name__})"
        if not isinstance(text, str):
            return f"{WITHHELD}returned {type(text).__name__}, and not text)"
    return without_credentials(text)
