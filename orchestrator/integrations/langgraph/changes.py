"""This module stores a JSON value as its difference from an earlier one, and combines two such changes.

A graph's state holds the whole conversation, so storing it whole each time would fill the log with copies.
"""

from typing import Any

from orchestrator.integrations.langgraph.values import TAG
from orchestrator.rules.seeds_and_hashes import same_value

# This stands for a key that a dict does not have.
_ABSENT: Any = object()


def difference(before: Any, after: Any) -> dict[str, Any]:
    """Returns the change that `patched` needs to make `after` from `before`."""
    if type(before) is type(after) is dict:
        changed = {
            key: difference(before.get(key), value)
            for key, value in after.items()
            if not _is_same(before.get(key, _ABSENT), value)
        }
        dropped = [key for key in before if key not in after]
        return {"keys": changed, "drop": dropped} if dropped else {"keys": changed}
    if type(before) is type(after) is list and (kept := _common_length(before, after)):
        return {"keep": kept, "add": after[kept:]}
    if type(before) is type(after) is str and before and after.startswith(before):
        return {"keep": len(before), "add": after[len(before) :]}
    return {"set": after}


def patched(before: Any, change: dict[str, Any]) -> Any:
    """Returns a value with a change applied. It shares its unchanged parts with `before`."""
    if "keys" in change:
        kept = {key: value for key, value in before.items() if key not in change.get("drop", ())}
        return kept | {key: patched(before.get(key), each) for key, each in change["keys"].items()}
    return before[: change["keep"]] + change["add"] if "keep" in change else change["set"]


def merged(before: Any, after: Any, current: Any, *, overwrites: bool) -> Any:
    """Makes the change from `before` to `after` in `current`, which others may have changed too.

    A list gains and loses the same items, and a dict is merged key by key. Any other value that both have
    changed is replaced only with `overwrites`.
    """
    if _is_same(before, current):
        return after
    if _is_same(before, after):
        return current
    versions = before, after, current
    if all(each is _ABSENT or type(each) is list for each in versions):
        return _merged_lists(*([] if each is _ABSENT else each for each in versions))
    if all(each is _ABSENT or (type(each) is dict and TAG not in each) for each in versions):
        dicts: list[dict[str, Any]] = [{} if each is _ABSENT else each for each in versions]
        values = {
            key: merged(*(each.get(key, _ABSENT) for each in dicts), overwrites=overwrites)
            for key in dicts[2] | dicts[1]
        }
        return {key: value for key, value in values.items() if value is not _ABSENT}
    return after if overwrites else current


def without_repeats(output: Any, state: dict[str, Any]) -> Any:
    """Shortens the lists and texts in a node's output that only extend those in its input."""
    if type(output) is list:
        return [without_repeats(each, state) for each in output]
    if type(output) is not dict:
        return output
    shortened = {}
    for key, value in output.items():
        is_long = key != TAG and type(value) in (list, str) and type(state.get(key)) is type(value)
        if is_long and "keep" in (change := difference(state[key], value)):
            shortened[key] = {TAG: "change", **change}
        else:
            shortened[key] = without_repeats(value, state)
    return shortened


def with_repeats(output: Any, state: dict[str, Any]) -> Any:
    """Reverses `without_repeats`."""
    if type(output) is list:
        return [with_repeats(each, state) for each in output]
    if type(output) is not dict:
        return output
    return {
        key: patched(state[key], value)
        if type(value) is dict and value.get(TAG) == "change"
        else with_repeats(value, state)
        for key, value in output.items()
    }


def _merged_lists(before: list[Any], after: list[Any], current: list[Any]) -> list[Any]:
    kept = _common_length(before, after)
    start = min(kept, _common_length(before, current))
    result, added, place = list(current), after[kept:], None
    for item in before[kept:]:
        is_still_wanted = item in added
        if (index := _index_of(item, result, start)) is not None:
            del result[index]
            place = index if place is None else min(place, index)
        elif is_still_wanted:
            # Others have removed the item, and this change has only moved it.
            added.remove(item)
    place = len(result) if place is None else place
    return [*result[:place], *added, *result[place:]]


def _index_of(item: Any, items: list[Any], start: int) -> int | None:
    """Finds an item from `start` on. A message is found by its id, since a later turn may have edited it."""
    id = _id_of(item)
    matches = (
        at for at in range(start, len(items)) if (_id_of(items[at]) == id if id else items[at] == item)
    )
    return next(matches, None)


def _id_of(item: Any) -> Any:
    return item["fields"].get("id") if type(item) is dict and item.get(TAG) == "object" else None


def _common_length(left: list[Any], right: list[Any]) -> int:
    pairs = enumerate(zip(left, right, strict=False))
    return next((index for index, pair in pairs if not _is_same(*pair)), min(len(left), len(right)))


def _is_same(left: Any, right: Any) -> bool:
    return left is right or same_value(left, right)
