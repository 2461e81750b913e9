"""Policy files: one set of settings in every notation, and damaged files."""

import json
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest
import yaml

from orchestrator import InvalidInput, Retry
from orchestrator.events.plan import Plan
from orchestrator.saga.policy_validation import read_policies
from tests.fuzz.harness import REFUSED, bounded_time, fuzz, outcome
from tests.fuzz.mutating import mangled_file
from tests.saga.test_policies import AS_TOML, PASTED, shop

# Without settings of its own, which would hide those of the file.
PROGRAM = replace(shop()._program(), own=frozenset())
WORDS = [
    *(
        "sagas",
        "steps",
        "shop",
        "charge",
        "compensation",
        "retry_policy",
        "circuit_breaker",
        "name",
        "enabled",
    ),
    *(
        "timeout",
        "run_timeout_ms",
        "&a ",
        "*a",
        "<<: *a",
        "<<: ",
        "!!null ",
        "!!set ",
        "? ",
        "- ",
        ": ",
        "  ",
    ),
    *("%YAML 1.1\n", "```", '"""', "[[", "a.", "0x", "1979-05-27", "\n\n", "# \n"),
]
ANCHORED = "retry_policy: &a {max_attempts: 4}\nsagas:\n  shop:\n    compensation: {<<: *a, timeout: 1m}\n"


def applied(source):
    return read_policies(source, [PROGRAM.graph.plan]).apply(PROGRAM).graph.plan


def settings(chance):
    """As they are written, and as they are meant."""
    written, meant = {}, {}
    for key in chance.sample(
        ["max_attempts", "backoff", "jitter", "timeout", "max_delay"], chance.randint(1, 4)
    ):
        if key in ("timeout", "max_delay"):
            ms = chance.randrange(1, 10 ** chance.randint(1, 9))
            forms = [(key, ms / 1_000), (key, f"{ms}ms"), (key, f"{ms / 1_000} s")]
            name, value = chance.choice([*forms, *((f"{key}_ms", each) for each in (ms, f"{ms}.", ms / 1))])
            written[name], meant[key] = value, pytest.approx(ms / 1_000)
        else:
            choices = {"max_attempts": [1, 7, 2**31 - 1], "backoff": ["constant", "exponential"]}
            written[key] = meant[key] = chance.choice(choices.get(key, [True, False]))
    return written, meant


def document(chance):
    """Also what it means for the step `reserve`, and for that step's compensation."""
    scopes, do, undo = [], {}, {}
    for _ in range(3):
        (own, meant), (compensation, meant_for_undo) = settings(chance), settings(chance)
        scopes.append(chance.choice([own, {"retry_policy": own}]) | {"compensation": compensation})
        do, undo = do | meant, undo | meant_for_undo
    return scopes[0] | {"sagas": {"shop": scopes[1] | {"steps": {"reserve": scopes[2]}}}}, do, undo


def as_toml(tree, path=()):
    tables = {key: value for key, value in tree.items() if isinstance(value, dict)}
    lines = [f"[{'.'.join(path)}]"] * bool(path)
    lines += [f"{key} = {json.dumps(value)}" for key, value in tree.items() if key not in tables]
    return "\n".join([*lines, *(as_toml(value, (*path, key)) for key, value in tables.items())])


def notation(chance, tree):
    suffix, write = chance.choice([(".toml", as_toml), (".yaml", yaml.safe_dump), (".yml", json.dumps)])
    return Path("policy" + chance.choice([suffix, ""]) if write is not json.dumps else "p.yml"), write(tree)


def test_every_notation_says_the_same():
    def check(chance):
        tree, do, undo = document(chance)
        path, text = notation(chance, tree)
        text = "\n" * chance.choice([0, 1, 60]) + chance.choice(["", "# timeout = 1\n"]) + text
        encoding, newline = chance.choice(["utf-8", "utf-8-sig", "utf-16"]), chance.choice(["\n", "\r\n"])
        path.write_text(text, encoding, newline=newline)

        plan = applied(path)

        assert plan == applied(tree), text
        for action, meant in ((plan.steps[0].do, do), (plan.steps[0].undo, undo)):
            found = {"timeout": action.timeout, **action.retry.model_dump()}
            assert {key: found[key] for key in meant} == meant, text

    fuzz(check, 30)


def test_damaged_files():
    def read(path, content):
        path.write_bytes(content)
        return applied(path)

    def check(chance):
        samples = [
            ("p.yaml", PASTED),
            ("p", PASTED),
            ("p.yml", ANCHORED),
            ("p.toml", AS_TOML),
            ("p", AS_TOML),
        ]
        path, text = (
            chance.choice(samples) if chance.random() < 0.8 else notation(chance, document(chance)[0])
        )

        plan = outcome(read, Path(path), mangled_file(chance, text, WORDS))

        if plan is not REFUSED:
            assert Plan.model_validate_json(plan.model_dump_json()) == plan
            for step in plan.steps:
                # What a file may set, code may set too.
                assert Retry(**step.do.retry.model_dump()).max_attempts >= 1

    fuzz(check, 300)


@pytest.mark.parametrize(
    ("name", "text", "timeout"),
    [
        ("p.yaml", "timeout_ms: 500.", 0.5),
        ("no-suffix", "\n" * 60 + "timeout: 5s", 5),
        ("no-suffix", "# a note\n\n\n" * 40 + "timeout = 5", 5),
    ],
    ids=["milliseconds with a point", "blank lines before YAML", "comments before TOML"],
)
def test_files_that_were_found(name, text, timeout):
    Path(name).write_text(text)
    with bounded_time():
        assert applied(name).steps[0].do.timeout == timeout


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("p.yaml", 'timeout: "\\U99999999"', "cannot be read"),
        ("p.toml", "# jiter\n" * 20_000 + "jiter = true", "line 20001: 'jiter' is not a key"),
        ("p.toml", "\n" + "a." * 100_000 + "b = 1", "line 2: this is nested too deeply"),
        ("p.toml", "[circuit_breaker]\nname = ['a', 'b']", "line 2: name needs one value"),
    ],
    ids=["no such character", "a key that many lines mention", "an endless key", "a list for a name"],
)
def test_refusals_that_were_found(name, text, said):
    Path(name).write_text(text)
    with bounded_time(), pytest.raises(InvalidInput, match=said):
        applied(name)


def test_what_only_python_can_pass():
    assert applied({"timeout_ms": timedelta(seconds=2)}).steps[0].do.timeout == 2
    with pytest.raises(InvalidInput, match="cannot be read"):
        applied("a\0b.yaml")
    with pytest.raises(InvalidInput, match="at timeout"):
        applied({"timeout": 10**5_000})
