"""An unnamed `facts.update` is stored under a digest of its function, which a newer Python must find too."""

import pytest

from orchestrator.rules.seeds_and_hashes import digest
from orchestrator.worker.context.function_identity import closure_digest, code_digest

UPDATES = [
    "lambda v: v + 1",
    "lambda v: v + 2",
    "lambda v: v - 1",
    "lambda v: v * -1",
    "lambda v: v + 1000.5",
    "lambda v: v < 1",
    "lambda v: v > 1",
    "lambda v: True",
    "lambda v: False",
    "lambda v: v or ''",
    "lambda v: v[:3]",
    "lambda v: v[3:4]",
    "lambda v: v in {1, 2, 3}",
    "lambda v: {'a': 1, 'b': 2}",
    "lambda v: {'a': 2, 'b': 1}",
    "lambda v: {'a': v['a'] - 1, 'b': v['b'] + 1}",
    "lambda v: {'b': v['b'] - 1, 'a': v['a'] + 1}",
    "lambda v: dict(v, a=1)",
    "lambda v: dict(v, b=1)",
    "lambda v: [each.price * 2 for each in v.lines]",
    "lambda v: [each.price * 3 for each in v.lines]",
    "lambda v: any(each > 1 for each in v)",
    "[lambda v: v + 7 for _ in [0]][0]",
]


def compiled(source):
    """pytest rewrites the code of this file, and a user's is not rewritten."""
    names = {}
    exec(source, names)
    return names["fn"]


def test_updates_that_say_different_things_have_different_digests():
    assert len({code_digest(compiled(f"fn = {each}")) for each in UPDATES}) == len(UPDATES)


def test_the_digests_are_the_same_on_every_python():
    documented = (
        "def fn(v):\n    '''One\n    two'''\n    def twice(n: int): return 2 * n\n    return twice(v)"
    )
    sources = [*(f"fn = {each}" for each in UPDATES), documented]

    assert digest([code_digest(compiled(each)) for each in sources]) == "76f07382a2a2eaf4086bfbc55a205d71"


@pytest.mark.parametrize(
    ("body", "is_told_apart"),
    [("return [lambda: each + held for each in v]", True), ("v[:1] = [held]", False), ("v.x = held", False)],
)
def test_what_an_update_holds_tells_it_apart_unless_it_assigns(body, is_told_apart):
    make = compiled(f"def fn(held):\n    def update(v): {body}\n    return update")

    assert (closure_digest(make(1), None) != closure_digest(make(2), None)) == is_told_apart
